//! The system calls that nothing in a sandbox may make. Builds and debuggers need none of them, and
//! they are the usual ways into the kernel.

use std::collections::BTreeMap;

use anyhow::Result;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const FORBIDDEN: &[libc::c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_file_load,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// A filter cannot see what these are asked to do. Programs fall back when told that they do not exist.
const ABSENT: &[libc::c_long] =
    &[libc::SYS_clone3, libc::SYS_io_uring_enter, libc::SYS_io_uring_register, libc::SYS_io_uring_setup];

/// Only one user exists here, so these could only fail, and with them most package managers. In an image
/// they do nothing, and succeed.
const CHANGING_OWNERS: &[libc::c_long] = &[
    libc::SYS_fchown,
    libc::SYS_fchownat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Also forbids new privileges. Every later thread and process inherits both.
pub(crate) fn install(setup: &wire::Setup) -> Result<()> {
    let always = |calls: &[libc::c_long]| calls.iter().map(|&call| (call, Vec::new())).collect::<Rules>();
    let mut forbidden = always(FORBIDDEN);
    // There the guest seals what is delivered. No command has the capability for it.
    if setup.pod.is_some() {
        forbidden.remove(&libc::SYS_mount);
    }

    let new_user_namespace = libc::CLONE_NEWUSER as u64;
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        forbidden.insert(call, vec![when(0, MaskedEq(new_user_namespace), &[new_user_namespace])?]);
    }
    let typing_into_terminals = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| when(1, Eq, &[request]));
    forbidden.insert(libc::SYS_ioctl, typing_into_terminals.into_iter().collect::<Result<_>>()?);
    // A network namespace does not contain every family: vsock, for one, would reach the machine's host.
    let contained =
        [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| family as u64);
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        forbidden.insert(call, vec![when(0, Ne, &contained)?]);
    }

    apply(forbidden, libc::EPERM)?;
    apply(always(ABSENT), libc::ENOSYS)?;
    if setup.image.is_some() {
        apply(always(CHANGING_OWNERS), 0)?;
    }
    #[cfg(target_arch = "x86_64")]
    refuse_x32()?;
    Ok(())
}

/// Matches when the comparison holds for all of `values`.
fn when(argument: u8, comparison: SeccompCmpOp, values: &[u64]) -> Result<SeccompRule> {
    let condition =
        |&value| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison.clone(), value);
    Ok(SeccompRule::new(values.iter().map(condition).collect::<Result<_, _>>()?)?)
}

fn apply(rules: Rules, errno: i32) -> Result<()> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), architecture)?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}

/// The x32 calls pass for x86-64 but have numbers of their own, so they would slip past the lists.
#[cfg(target_arch = "x86_64")]
fn refuse_x32() -> Result<()> {
    const X32_BIT: u32 = 0x4000_0000;
    let step = |code: u32, jf, k| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k };
    Ok(seccompiler::apply_filter_all_threads(&[
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, X32_BIT),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ])?)
}
