use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};

use super::*;

/// Begins as a capture does, so that it may be replaced.
fn own(text: &str) -> Vec<u8> {
    [crate::capture::file::MAGIC, text.as_bytes()].concat()
}

fn put(path: &Path, text: &str) -> anyhow::Result<()> {
    Output::create(path)?.replace(|out| out.write_all(text.as_bytes()))
}

fn entries(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn a_file_is_private_and_appears_only_when_written() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.stall");
    let output = Output::create(&path).unwrap();
    assert_eq!(entries(directory.path()), 0);
    for text in ["first", "second"] {
        output.replace(|out| out.write_all(&own(text))).unwrap();
        assert_eq!(fs::read(&path).unwrap(), own(text));
    }
    assert_eq!((path.metadata().unwrap().mode() & 0o777, entries(directory.path())), (0o600, 1));
}

#[test]
fn a_failed_write_keeps_the_previous_version_and_no_litter() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.stall");
    fs::write(&path, own("good")).unwrap();
    let fill_disk = |out: &mut dyn Write| {
        out.write_all(&vec![0; 1 << 20])?;
        Err(io::ErrorKind::StorageFull.into())
    };
    let error = Output::create(&path).unwrap().replace(fill_disk).unwrap_err();
    assert!(error.to_string().contains("no space is left"), "{error}");
    assert_eq!((fs::read(&path).unwrap(), entries(directory.path())), (own("good"), 1));
}

#[test]
fn a_path_that_cannot_be_written_is_refused_at_once() {
    let directory = tempfile::tempdir().unwrap();
    put(&directory.path().join("file"), "").unwrap();
    symlink("loop", directory.path().join("loop")).unwrap();
    for (path, cause) in [
        ("missing/a", "does not exist"),
        (".", "is a directory"),
        ("new/", "is a directory"),
        ("file/a", "Not a directory"),
        ("loop/a", "Too many levels"),
    ] {
        let error = Output::create(&directory.path().join(path)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn links_of_untrusted_users_are_refused_anywhere_in_the_path() {
    let directory = tempfile::tempdir().unwrap();
    let at = |name| directory.path().join(name);
    fs::create_dir(at("real")).unwrap();
    symlink("real", at("folder")).unwrap();
    symlink("real/victim", at("file")).unwrap();
    for path in ["folder/a", "file"] {
        let error = resolve::destination(&at(path), &[]).unwrap_err().to_string();
        assert!(error.contains("symbolic link that another user"), "{error}");
    }
    put(&at("folder/a"), "own link").unwrap();
    assert_eq!(fs::read_to_string(at("real/a")).unwrap(), "own link");
}

#[test]
fn a_link_that_appears_later_is_replaced_and_not_followed() {
    let directory = tempfile::tempdir().unwrap();
    let (path, victim) = (directory.path().join("a"), directory.path().join("victim"));
    fs::write(&victim, own("precious")).unwrap();
    let output = Output::create(&path).unwrap();
    symlink(&victim, &path).unwrap();
    output.replace(|out| out.write_all(b"capture")).unwrap();
    assert_eq!(
        [victim, path].map(|file| fs::read(file).unwrap()),
        [own("precious"), b"capture".into()]
    );
}

#[test]
fn a_foreign_file_or_a_link_to_one_stays_whenever_it_appears() {
    let directory = tempfile::tempdir().unwrap();
    let [file, link] = ["file", "link"].map(|name| directory.path().join(name));
    let early = [&file, &link].map(|path| Output::create(path).unwrap());
    fs::write(&file, "precious").unwrap();
    symlink(&file, &link).unwrap();
    for output in early {
        assert!(output.replace(|out| out.write_all(b"capture")).unwrap_err().is::<NotOurs>());
        assert!(Output::create(output.path()).unwrap_err().is::<NotOurs>());
        assert_eq!(fs::read_to_string(output.path()).unwrap(), "precious");
    }
    assert!(link.is_symlink() && entries(directory.path()) == 2);
}

#[test]
fn a_pipe_is_written_to_and_stays_a_pipe() {
    let directory = tempfile::tempdir().unwrap();
    let (pipe, link) = (directory.path().join("pipe"), directory.path().join("link"));
    rustix::fs::mknodat(rustix::fs::CWD, &pipe, rustix::fs::FileType::Fifo, Mode::RWXU, 0).unwrap();
    symlink(&pipe, &link).unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read_to_string(&pipe).unwrap());
        put(&link, "streamed").unwrap();
        assert_eq!(reader.join().unwrap(), "streamed");
    });
    assert!(link.is_symlink() && pipe.metadata().unwrap().file_type().is_fifo());
    assert!(Output::create(Path::new("/dev/null")).unwrap().is_stream());
}
