//! `completions` and `man`, both drawn from the command tree.

use std::io::{self, Write};
use std::process::ExitCode;

use clap_mangen::Man;

use super::{names, to_stdout};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    #[arg(value_parser = names::name::<clap_complete::Shell>())]
    shell: clap_complete::Shell,
}

pub fn completions(args: CompletionsArgs, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails, so it gets memory to write to.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "stalltrace", &mut script);
    to_stdout(|out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(command: clap::Command) -> anyhow::Result<ExitCode> {
    to_stdout(|out| page(command, out))?;
    Ok(ExitCode::SUCCESS)
}

/// One page with a section for each command, so that there is one file to install.
fn page(command: clap::Command, out: &mut dyn Write) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let top = Man::new(command.clone());
    top.render_title(out)?;
    top.render_name_section(out)?;
    top.render_synopsis_section(out)?;
    top.render_options_section(out)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        writeln!(out, ".SH \"STALLTRACE {}\"", subcommand.get_name().to_uppercase())?;
        let man = Man::new(subcommand.clone());
        let mut sections = Vec::new();
        man.render_description_section(&mut sections)?;
        man.render_synopsis_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        for line in String::from_utf8_lossy(&sections).lines() {
            writeln!(out, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    writeln!(out, ".SH EXAMPLES\n.nf")?;
    for line in super::EXAMPLES.lines().skip(1) {
        writeln!(out, "{}", line.replace('-', "\\-"))?;
    }
    writeln!(out, ".fi")
}
