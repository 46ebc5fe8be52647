//! Debug files from the servers in `DEBUGINFOD_URLS`.
//!
//! `curl` does the transfer, so that the host's certificates and proxy settings apply.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

const DEFAULT_STALL_SECONDS: u64 = 5;
/// For all downloads of one run together.
const DEFAULT_TOTAL_SECONDS: u64 = 120;
const MAX_FILE_BYTES: u64 = 4 << 30;
/// curl's exit statuses for a local file that is missing, for one too large, and for HTTP's errors.
const NO_SUCH_FILE: i32 = 37;
const TOO_LARGE: i32 = 63;
const HTTP_ERROR: i32 = 22;
/// These two are as in elfutils, whose cache we share. It notes a miss as an empty file.
const MISS_HOLDS: Duration = Duration::from_secs(600);
const RETRIES: usize = 2;

#[derive(PartialEq)]
enum Answer {
    Served,
    Absent,
    /// The server has a fault that may pass.
    Busy,
    Failed(String),
}

pub struct Debuginfod {
    /// A server that fails to answer is dropped, so that it costs one timeout.
    urls: Vec<String>,
    has_lost_server: bool,
    cache: Option<PathBuf>,
    pub stall_seconds: u64,
    time_left: Duration,
}

impl Debuginfod {
    pub fn new(urls: &str, cache: Option<PathBuf>) -> Debuginfod {
        Debuginfod {
            urls: usable_urls(urls),
            has_lost_server: false,
            cache,
            stall_seconds: DEFAULT_STALL_SECONDS,
            time_left: Duration::from_secs(DEFAULT_TOTAL_SECONDS),
        }
    }

    pub fn from_environment() -> Debuginfod {
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let seconds = |name| env::var(name).ok()?.parse().ok().filter(|seconds| *seconds > 0);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let cache =
            path("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches?.join("debuginfod_client")));
        Debuginfod {
            stall_seconds: seconds("DEBUGINFOD_TIMEOUT").unwrap_or(DEFAULT_STALL_SECONDS),
            time_left: Duration::from_secs(
                seconds("DEBUGINFOD_MAXTIME").unwrap_or(DEFAULT_TOTAL_SECONDS),
            ),
            ..Debuginfod::new(&env::var("DEBUGINFOD_URLS").unwrap_or_default(), cache)
        }
    }

    /// The first file that `open` accepts, from the cache or else from a server.
    pub fn fetch<T>(&mut self, build_id: &str, open: impl Fn(&Path) -> Option<T>) -> Option<T> {
        if self.urls.is_empty() {
            return None;
        }
        let cached = self.cache.as_ref().map(|cache| cache.join(build_id).join("debuginfo"));
        if cached.as_deref().is_some_and(is_recent_miss) {
            return None;
        }
        if let Some(found) = cached.as_deref().and_then(&open) {
            return Some(found);
        }
        let cache = self.cache.clone().filter(|cache| make_own_dir(cache));
        let new_file = || NamedTempFile::new_in(cache.clone().unwrap_or_else(env::temp_dir)).ok();
        // Failing to keep a file costs only a later download.
        let keep = |file: NamedTempFile| {
            let dir = cache.as_ref().map(|cache| cache.join(build_id));
            dir.filter(|dir| make_own_dir(dir)).map(|dir| file.persist(dir.join("debuginfo")))
        };
        let mut is_absent = !self.has_lost_server;
        for url in self.urls.clone() {
            let file = new_file()?;
            let mut answers = (0..=RETRIES).map(|_| self.download(&url, build_id, file.as_file()));
            let answer = answers.find(|answer| *answer != Answer::Busy).unwrap_or(Answer::Busy);
            is_absent &= answer == Answer::Absent;
            let problem = match answer {
                Answer::Served => match open(file.path()) {
                    Some(found) => return Some(found).inspect(|_| drop(keep(file))),
                    None => continue,
                },
                Answer::Absent => continue,
                Answer::Busy => {
                    "it is unavailable for now. Run `stalltrace report` again later".into()
                }
                Answer::Failed(problem) => problem,
            };
            warn(&url, &problem);
            self.urls.retain(|other| *other != url);
            self.has_lost_server = true;
        }
        drop(is_absent.then(new_file).flatten().map(keep));
        None
    }

    fn download(&mut self, url: &str, build_id: &str, to: &std::fs::File) -> Answer {
        let Some(output) = to.try_clone().ok().filter(|_| self.time_left >= Duration::from_secs(1))
        else {
            return Answer::Failed("the time for downloads is up. Raise DEBUGINFOD_MAXTIME".into());
        };
        let started = Instant::now();
        let stall_seconds = self.stall_seconds.to_string();
        let result = Command::new("curl")
            .args(["--disable", "--silent", "--fail", "--location", "--globoff"])
            .args(["--proto", "=http,https,file", "--proto-redir", "=http,https"])
            .args(["--connect-timeout", &stall_seconds])
            .args(["--speed-limit", "1024", "--speed-time", &stall_seconds])
            .args(["--max-time", &self.time_left.as_secs().to_string()])
            .args(["--max-filesize", &MAX_FILE_BYTES.to_string()])
            .arg("--show-error")
            .args(["--url", &format!("{url}/buildid/{build_id}/debuginfo")])
            .stdin(Stdio::null())
            .stdout(output)
            .output();
        self.time_left = self.time_left.saturating_sub(started.elapsed());
        let Output { status, stderr, .. } = match result {
            Ok(output) => output,
            Err(error) => {
                return Answer::Failed(format!(
                    "cannot run curl: {error}. Install curl, or use --debug-dir"
                ));
            }
        };
        // It says "The requested URL returned error: 404".
        let message = String::from_utf8_lossy(&stderr);
        let http_status =
            message.split_once("error: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
        match (status.code(), http_status) {
            (Some(0), _) => Answer::Served,
            (Some(NO_SUCH_FILE | TOO_LARGE), _) | (Some(HTTP_ERROR), Some(404)) => Answer::Absent,
            (Some(HTTP_ERROR), Some(500..)) => Answer::Busy,
            _ => Answer::Failed(format!(
                "it did not deliver (curl's {status}). Check DEBUGINFOD_URLS, or raise DEBUGINFOD_TIMEOUT"
            )),
        }
    }
}

/// `eprintln!` would panic on a terminal that has gone, before the capture is written.
fn warn(url: &str, problem: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "warning: no debug files from {url}: {problem}.");
}

/// A tag such as `ima:enforcing` holds for the servers that follow it.
fn usable_urls(list: &str) -> Vec<String> {
    let (mut urls, mut is_enforcing) = (Vec::new(), false);
    for word in list.split_whitespace() {
        match word.strip_prefix("ima:") {
            Some(policy) => is_enforcing = policy == "enforcing",
            None if !word.contains("://") => {}
            None if is_enforcing => warn(
                word,
                "ima:enforcing asks for signatures, which stalltrace cannot verify. Fetch them \
                 with debuginfod-find, and give --debug-dir",
            ),
            None => urls.push(word.trim_end_matches('/').into()),
        }
    }
    urls
}

fn is_recent_miss(path: &Path) -> bool {
    let miss = path.metadata().ok().filter(|about| about.len() == 0);
    miss.and_then(|about| about.modified().ok()?.elapsed().ok()).is_some_and(|age| age < MISS_HOLDS)
}

/// Under `sudo -E` the cache is in the user's home. Root must not write there, where the user
/// could plant links, and could not remove root's files afterwards.
fn make_own_dir(dir: &Path) -> bool {
    let me = crate::sys::process::effective_uid();
    let owners: Vec<u32> =
        dir.ancestors().flat_map(Path::symlink_metadata).map(|found| found.uid()).collect();
    owners.iter().all(|owner| *owner == me || *owner == 0)
        && DirBuilder::new().recursive(true).mode(0o700).create(dir).is_ok()
}
