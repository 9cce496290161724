//! Running the same cases on several back ends.

/// Makes a module for each back end, with a test for each case. A case takes a rig.
macro_rules! on_backends {
    ([$($backend:ident),*] $($case:ident)*) => {
        on_backends!(@each [$($backend)*] [$($case)*]);
    };
    (@each [$($backend:ident)*] $cases:tt) => {
        $(mod $backend { on_backends!(@marked $backend $cases); })*
    };
    (@marked qemu $cases:tt) => {
        on_backends!(@tests qemu [ignore = "`scripts/test-vm qemu` runs it"] $cases);
    };
    (@marked firecracker $cases:tt) => {
        on_backends!(@tests firecracker [ignore = "`scripts/test-vm firecracker` runs it"] $cases);
    };
    (@marked kubernetes $cases:tt) => {
        on_backends!(@tests kubernetes [ignore = "`scripts/test-cluster` runs it"] $cases);
    };
    (@marked $backend:ident $cases:tt) => {
        on_backends!(@tests $backend [cfg(test)] $cases);
    };
    (@tests $backend:ident [$mark:meta] [$($case:ident)*]) => {$(
        #[test]
        #[$mark]
        fn $case() {
            super::$case(crate::rig::Rig::new().on(stringify!($backend)));
        }
    )*};
}
