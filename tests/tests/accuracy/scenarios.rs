//! Fresh runs of the scenarios that rest on samples. The gate replays a saved run of each.

use stalltrace_tests::scenarios::Scenario;

macro_rules! claims {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            Scenario::named(&stringify!($name).replace('_', "-")).run();
        }
    )*};
}

claims! {
    census_long_wait
    census_short_waits
    census_postgres
    frozen
    many_waiters
    many_waiters_exact
    windows_steady
    windows_tight
    samples_cpu
    samples_faults
    heap_trim
    leak
    leak_on_jemalloc
}
