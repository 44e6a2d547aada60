//! A Linux that is booted under qemu, runs one shell script, and sends back the files that it wrote.

use crate::{
    node, root,
    skillspy::{Recording, binary, stdout_of},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};
use tempfile::TempDir;

/// The script runs in `/out`. Its output is no terminal, on which the demo would wait for a key.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; ip link set lo up
cd /out; timeout 900 sh /script </dev/null >/tmp/printed 2>&1; cat /tmp/printed
for file in *; do echo "<file $file>"; gzip <"$file" | base64; echo "</file>"; done 2>/dev/null
poweroff -f"#;
const SECONDS: &str = "1200";

/// The guest's root folder, before it is booted.
pub struct Guest {
    folder: TempDir,
    qemu: Vec<&'static str>,
    console: &'static str,
    kernel: PathBuf,
}

/// All that the guest printed.
pub struct Console(String);

fn installed(name: &str, tier: &str) -> PathBuf {
    let path = root().join("target").join(name);
    assert!(path.exists(), "{name} is not installed: run `cargo xtask {tier}`");
    path
}

impl Guest {
    fn new(qemu: &'static str, console: &'static str, kernel: PathBuf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let guest = Self { folder, qemu: qemu.split(' ').collect(), console, kernel };
        guest.prepare("mkdir -p usr/bin proc sys dev tmp out; ln -s usr/bin bin", &[]);
        guest
    }

    /// With this host's skillspy and Node 20.
    pub fn x86_64(linux: &str) -> Self {
        let kernel = installed(&format!("vmlinuz-{linux}"), "test-old-kernel");
        let guest = Self::new("qemu-system-x86_64 -cpu max", "ttyS0 no_timer_check", kernel);
        let script = r#"cp "$(command -v busybox)" bin; strip -o bin/skillspy "$1"; cp "$2" bin/node
            cp --parents $(ldd bin/node bin/skillspy | grep -o '/lib[^ :]*' | sort -u) ."#;
        guest.prepare(script, &[&binary(), &node("20")]);
        guest
    }

    /// `pages` is `4k` or `16k`. The processor signs return addresses.
    pub fn arm64(pages: &str, major: &str) -> Self {
        let [kernel, system, node, skillspy] =
            [&format!("linux-{pages}"), "system", &format!("node-{major}"), "skillspy"]
                .map(|name| installed(&format!("arm64/{name}"), "test-arm64"));
        let qemu = "qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on,sve=off";
        let guest = Self::new(qemu, "ttyAMA0", kernel);
        let script = r#"cp -a "$1"/usr/{bin,lib} usr; ln -s usr/lib lib
            cp "$2" bin/node; cp "$3" bin/skillspy"#;
        guest.prepare(script, &[&system, &node, &skillspy]);
        guest
    }

    /// Where a file must be put to have this name in the guest.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join("root").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn prepare(&self, script: &str, files: &[&Path]) {
        let mut bash = Command::new("bash");
        bash.args(["-ec", script, "bash"]).args(files);
        stdout_of(bash.current_dir(self.path("init").parent().unwrap()));
    }

    pub fn run(self, script: &str) -> Console {
        let _isolation = crate::isolation::saturating();
        fs::write(self.path("init"), INIT).unwrap();
        fs::write(self.path("script"), script).unwrap();
        self.prepare("chmod +x init; find . | cpio --quiet -o -H newc >../initrd", &[]);
        let mut qemu = Command::new("timeout");
        qemu.arg(SECONDS).args(&self.qemu).stdin(Stdio::null()).current_dir(&self.folder);
        qemu.args("-m 3072 -smp 2 -nic none -nographic -no-reboot -initrd initrd".split(' '));
        qemu.arg("-kernel").arg(&self.kernel);
        qemu.args(["-append", &format!("console={} quiet panic=-1", self.console)]);
        Console(stdout_of(&mut qemu).replace('\r', ""))
    }
}

impl Console {
    pub fn printed(&self) -> &str {
        self.0.split("<file ").next().unwrap()
    }

    #[track_caller]
    pub fn assert_printed(&self, texts: &[&str]) {
        for text in texts {
            assert!(self.printed().contains(text), "no `{text}` in: {}", self.printed());
        }
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        let rest = self.0.split_once(&format!("<file {name}>"));
        let (_, rest) = rest.unwrap_or_else(|| panic!("no {name} after: {}", self.printed()));
        let text = rest.split("</file>").next().unwrap().replace('\n', "");
        let packed = tempfile::NamedTempFile::new().unwrap();
        fs::write(&packed, STANDARD.decode(text).unwrap()).unwrap();
        Command::new("gzip").arg("-dc").arg(packed.path()).output().unwrap().stdout
    }

    pub fn recording(&self, name: &str) -> Recording {
        Recording::of(self.file(name))
    }
}
