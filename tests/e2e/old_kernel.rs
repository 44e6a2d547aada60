//! Debian 12's Linux 6.1, which has no uprobe_multi, under qemu.

use skillspy_tests::{
    node, root,
    skillspy::{binary, stdout_of},
};
use std::process::Command;

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; ip link set lo up
# The console is a terminal, on which the demo would wait for a key.
(skillspy doctor; skillspy demo --duration 30s --budget 100; echo \"exit status $?\") 2>&1 | cat
poweroff -f";

const BOOT: &str = r#"
    mkdir -p root/{bin,proc,sys,dev,tmp}; cd root
    cp "$(command -v busybox)" bin; strip -o bin/skillspy "$0"; cp "$1" bin/node
    cp --parents $(ldd bin/node bin/skillspy | grep -o '/lib[^ :]*' | sort -u) .
    echo "$3" >init; chmod +x init; find . | cpio --quiet -o -H newc >../initrd
    timeout 600 qemu-system-x86_64 -m 2048 -smp 2 -cpu max -nic none -nographic -no-reboot \
        -kernel "$2" -initrd ../initrd -append 'console=ttyS0 quiet no_timer_check panic=-1'"#;

#[test]
#[ignore = "it boots a kernel: run `cargo xtask test-old-kernel`"]
fn the_demo_finds_its_faults_on_linux_6_1() {
    let (folder, kernel) = (tempfile::tempdir().unwrap(), root().join("target/vmlinuz-6.1"));
    assert!(kernel.exists(), "the kernel is not installed: run `cargo xtask test-old-kernel`");
    let console = stdout_of(
        Command::new("bash")
            .args(["-ec", BOOT])
            .args([binary(), node("20"), kernel])
            .arg(INIT)
            .current_dir(&folder),
    );
    for text in [
        "Linux 6.1.",
        "accepts every program",
        "without uprobe_multi",
        "makeBookingId",
        "SA-SKL-MEM-004",
        "0 events lost",
        "exit status 0",
    ] {
        assert!(console.contains(text), "no `{text}` in: {console}");
    }
}
