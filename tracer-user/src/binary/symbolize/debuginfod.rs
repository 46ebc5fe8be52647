//! Debug files from the servers in `DEBUGINFOD_URLS`.
//!
//! `curl` does the transfer, so that the host's certificates and proxy settings apply.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const DEFAULT_STALL_SECONDS: u64 = 5;
/// For all downloads of one run together.
const DEFAULT_TOTAL_SECONDS: u64 = 120;
const MAX_FILE_BYTES: u64 = 4 << 30;
/// curl's exit statuses for a file that is missing or too large. The server itself works.
const NOT_SERVED: [i32; 3] = [22, 37, 63];

pub struct Debuginfod {
    /// A server that fails to answer is dropped, so that it costs one timeout.
    urls: Vec<String>,
    cache: Option<PathBuf>,
    pub stall_seconds: u64,
    time_left: Duration,
}

impl Debuginfod {
    pub fn new(urls: &str, cache: Option<PathBuf>) -> Debuginfod {
        let urls = urls.split_whitespace().filter(|url| url.contains("://"));
        Debuginfod {
            urls: urls.map(|url| url.trim_end_matches('/').into()).collect(),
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
        if let Some(found) = cached.as_deref().and_then(&open) {
            return Some(found);
        }
        let cache = self.cache.clone().filter(|cache| make_own_dir(cache));
        for url in self.urls.clone() {
            let file = tempfile::NamedTempFile::new_in(cache.clone().unwrap_or_else(env::temp_dir))
                .ok()?;
            if self.download(&url, build_id, file.as_file())
                && let Some(found) = open(file.path())
            {
                if let Some(dir) =
                    cache.map(|cache| cache.join(build_id)).filter(|dir| make_own_dir(dir))
                {
                    // The file is open already. Failing to keep it costs only a later download.
                    let _ = file.persist(dir.join("debuginfo"));
                }
                return Some(found);
            }
        }
        None
    }

    fn download(&mut self, url: &str, build_id: &str, to: &std::fs::File) -> bool {
        let Some(output) = to.try_clone().ok().filter(|_| self.time_left >= Duration::from_secs(1))
        else {
            return false;
        };
        let started = Instant::now();
        let stall_seconds = self.stall_seconds.to_string();
        let status = Command::new("curl")
            .args(["--disable", "--silent", "--fail", "--location", "--globoff"])
            .args(["--proto", "=http,https,file", "--proto-redir", "=http,https"])
            .args(["--connect-timeout", &stall_seconds])
            .args(["--speed-limit", "1024", "--speed-time", &stall_seconds])
            .args(["--max-time", &self.time_left.as_secs().to_string()])
            .args(["--max-filesize", &MAX_FILE_BYTES.to_string()])
            .args(["--url", &format!("{url}/buildid/{build_id}/debuginfo")])
            .stdin(Stdio::null())
            .stdout(output)
            .status();
        self.time_left = self.time_left.saturating_sub(started.elapsed());
        let problem = match status {
            Ok(status) if status.success() => return true,
            Ok(status) if status.code().is_some_and(|code| NOT_SERVED.contains(&code)) => {
                return false;
            }
            Ok(status) => format!(
                "it did not deliver (curl's {status}). Check DEBUGINFOD_URLS, or raise DEBUGINFOD_TIMEOUT"
            ),
            Err(error) => format!("cannot run curl: {error}. Install curl, or use --debug-dir"),
        };
        eprintln!("warning: no debug files from {url}: {problem}.");
        self.urls.retain(|other| other != url);
        false
    }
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
