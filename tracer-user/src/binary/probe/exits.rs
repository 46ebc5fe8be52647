//! The places at which a call ends, since return probes are not safe.

use super::ProbeSite;
use crate::binary::code::{Callee, Flow};
use crate::binary::glibc::Glibc;
use crate::binary::{Binary, ElfAddress, EntryPoint, Role};

/// Of an entry point and all that it jumps to.
const MAX_FUNCTIONS: usize = 32;
const MAX_BYTES: u64 = 128 << 10;

impl Binary {
    /// Every instruction through which a call of `entry` can return its result, also in the
    /// functions that it jumps to. `None` if there may be another.
    pub fn exits(&self, entry: &EntryPoint) -> Option<Vec<ProbeSite>> {
        let mut functions = vec![entry.start.0];
        let mut exits = Vec::new();
        let (mut next, mut left_bytes) = (0, MAX_BYTES);
        while let Some(&start) = functions.get(next) {
            next += 1;
            let body = self.body(start).filter(|_| next <= MAX_FUNCTIONS)?;
            left_bytes = left_bytes.checked_sub(body.size_bytes())?;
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
                    Callee::Unknown if self.glibc().is_some_and(Glibc::has_hooks) => {}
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
}
