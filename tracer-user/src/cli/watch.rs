//! `stalltrace watch`.

use super::console::{say, to_stdout};
use super::record::{SharedArgs, TargetArgs, announce, budget};
use super::units;
use crate::collect::Options;
use crate::probes::kernel;
use crate::render::printable;

use crate::watch::{self, Console, Settings};
use anyhow::Result;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Save a capture and a report here for each episode. It is made if it is missing
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// How much of the latest time to keep in memory, from 10s to 30m
    #[arg(long, value_name = "DURATION", value_parser = keep, default_value = "5m")]
    keep: Duration,
    /// Delete our oldest files in DIR when they take more than this, such as 200M or 2GiB
    #[arg(long, value_name = "SIZE", value_parser = units::size, default_value = "500M")]
    max_size: u64,
    /// Aim to slow the target and other processes by no more than this
    #[arg(long, value_name = "PERCENT", value_parser = budget, default_value = "0.5%")]
    budget: f64,
    /// Serve /metrics and /debug/pprof/VIEW, with no authentication: a PORT on loopback, or HOST:PORT
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    shared: SharedArgs,
    /// Start a new recording after this long
    #[arg(long, hide = true, value_parser = units::duration)]
    renew_after: Option<Duration>,
    #[command(flatten)]
    target: TargetArgs,
}

fn keep(text: &str) -> Result<Duration, String> {
    let keep = Some(units::duration(text)?).filter(|keep| (10..=1800).contains(&keep.as_secs()));
    keep.ok_or_else(|| "give a time from 10s to 30m".to_owned())
}

/// `9110`, `:9110`, `localhost:9110`, `[::1]:9110` or `http://0.0.0.0:9110/`.
fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let text = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let mut found: Vec<SocketAddr> = text
        .to_socket_addrs()
        .map_err(|error| {
            format!(
                "{error}. Give a port up to 65535, or HOST:PORT as in 10.0.0.5:9110 or [::1]:9110"
            )
        })?
        .collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    found.first().copied().ok_or_else(|| "that host has no address".to_owned())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let selector = args.target.selector();
    selector.resolve()?;
    kernel::check_privilege()?;
    let options = Options {
        keep: Some(args.keep),
        budget: Some(args.budget),
        ..args.shared.options(selector)
    };
    let Args { dir: directory, max_size: most_bytes, listen, renew_after, keep, .. } = args;
    let console = Console {
        announce,
        // A line that cannot be printed must not end the watch.
        tell: |line| _ = to_stdout(|out| writeln!(out, "{}", printable(line))),
        warn: |line| say(line),
    };
    let renew_after = renew_after.unwrap_or(watch::renewal_period(keep));
    let status =
        watch::run(&Settings { options, directory, most_bytes, listen, renew_after }, &console)?;
    Ok(status.map_or(ExitCode::SUCCESS, ExitCode::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_on_loopback_unless_it_names_a_host() {
        for text in ["9110", ":9110", " 9110 ", "127.0.0.1:9110", "http://localhost:9110/"] {
            assert_eq!(address(text).unwrap().to_string(), "127.0.0.1:9110", "{text}");
        }
        assert_eq!(address("[::]:1").unwrap().to_string(), "[::]:1");
        assert!(["", "99999", "127.0.0.1", ":http"].into_iter().all(|text| address(text).is_err()));
    }
}
