//! The places at which a call ends, since return probes are not safe.

use super::{ProbeSite, TimedFunction};
use crate::binary::code::{Body, Callee, Flow, Instruction, Target};
use crate::binary::unwind::is_frameless;
use crate::binary::{Binary, ElfAddress, EntryPoint, Role};
use stalltrace_common::rule::{RuleKind, rule_at};

const MAX_TAIL_CALLED: usize = 32;

impl Binary {
    /// Where `instruction` goes, if it is a jump out of `body`.
    pub(in crate::binary) fn tail_target(
        &self,
        body: &Body,
        instruction: &Instruction,
    ) -> Option<Target> {
        match instruction.flow {
            Flow::Branch(to) | Flow::Jump(Target::Direct(to)) => {
                (!body.contains(to)).then_some(Target::Direct(to))
            }
            // With a frame still on the stack it is a switch. Without one it may be either.
            Flow::Jump(Target::Computed) => {
                let rule = rule_at(self.unwind_rows(), instruction.address);
                (is_frameless(self.arch(), rule) || rule.is(RuleKind::Gap))
                    .then_some(Target::Computed)
            }
            Flow::Jump(slot) => Some(slot),
            _ => None,
        }
    }

    /// Every instruction through which a call of `entry` can return its result, also in the
    /// functions that it jumps to. `None` if there may be another.
    pub fn exits(&self, entry: &EntryPoint) -> Option<Vec<ProbeSite>> {
        let mut functions = vec![entry.start.0];
        let mut exits = Vec::new();
        let mut next = 0;
        while let Some(&start) = functions.get(next) {
            next += 1;
            let body = self.body(start).filter(|_| next <= MAX_TAIL_CALLED)?;
            for instruction in &body.instructions {
                if instruction.flow == Flow::Return {
                    exits.push(self.site(instruction)?);
                }
                let Some(target) = self.tail_target(&body, instruction) else { continue };
                let callee = self.callee(target);
                if self.returns_its_argument(&callee, entry.role)
                    && matches!(instruction.flow, Flow::Jump(_))
                {
                    exits.push(ProbeSite {
                        result_in_first_argument: true,
                        ..self.site(instruction)?
                    });
                    continue;
                }
                match callee {
                    Callee::Local(start) if functions.contains(&start) => {}
                    Callee::Local(start) => functions.push(start),
                    // glibc's first call goes through a hook, which jumps back to the entry.
                    Callee::Unknown if self.has_malloc_hooks() => {}
                    _ => return None,
                }
            }
        }
        exits.sort_by_key(|exit| exit.address);
        exits.dedup();
        (!exits.is_empty()).then_some(exits)
    }

    fn returns_its_argument(&self, callee: &Callee, role: Role) -> bool {
        let name = match callee {
            Callee::Named(name) => Some(name.as_str()),
            Callee::Local(start) => self.function_at(ElfAddress(*start)).and_then(|f| f.name),
            // The only routine chosen by CPU whose result `calloc` can return is `memset`.
            Callee::Resolved => return role == Role::Calloc,
            Callee::Unknown => None,
        };
        matches!(name, Some("memset" | "memcpy" | "memmove"))
    }

    /// `None` for a function that may loop back to its entry, or leave by a conditional jump.
    pub(in crate::binary) fn timed(&self, name: &'static str, start: u64) -> Option<TimedFunction> {
        let body = self.body(start).filter(|body| !body.is_jump_target(start))?;
        let entry = self.entry_site(&body, start, 3)?;
        let mut exits = Vec::new();
        for instruction in &body.instructions {
            if instruction.flow == Flow::Return {
                exits.push(self.site(instruction)?);
            } else if self.tail_target(&body, instruction).is_some() {
                matches!(instruction.flow, Flow::Jump(Target::Direct(_))).then_some(())?;
                exits.push(self.site(instruction)?);
            }
        }
        let is_sound = !exits.is_empty() && exits.iter().all(|exit| exit.address != entry.address);
        is_sound.then_some(TimedFunction { name, start: ElfAddress(start), entry, exits })
    }
}
