//! Real database servers, each for one test, on a free port of loopback and with no password.
//!
//! Call `isolate_network` first, so that nothing else can reach them.

use crate::{Process, root, skillspy::stdout_of, wait_for};
use rustix::process::Signal;
use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};
use tempfile::TempDir;

/// Postgres and MariaDB refuse to run as root.
const NOBODY: u32 = 65534;

/// It is stopped when it is dropped.
pub struct Database {
    process: Process,
    pub port: u16,
    folder: TempDir,
}

/// Whether clients connect over TLS. The certificate is self-signed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls,
}

/// A server's folder and port, before it runs.
struct Home {
    folder: TempDir,
    port: u16,
}

impl Home {
    fn new(security: Security) -> Self {
        // `TMPDIR` may be closed to other users.
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        chown(folder.path(), Some(NOBODY), Some(NOBODY)).expect("the tests need root");
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let home = Self { folder, port };
        if security == Security::Tls {
            let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                           -subj /CN=localhost -keyout key.pem -out cert.pem";
            stdout_of(&mut home.command("openssl", request));
        }
        home
    }

    /// `{home}` and `{port}` are filled in, and the arguments are divided at spaces.
    fn command(&self, program: impl AsRef<Path>, arguments: &str) -> Command {
        let home = self.folder.path();
        let arguments = arguments
            .replace("{home}", home.to_str().unwrap())
            .replace("{port}", &self.port.to_string());
        let mut command = Command::new(program.as_ref());
        command.args(arguments.split_whitespace()).current_dir(home).uid(NOBODY).gid(NOBODY);
        command.stdin(Stdio::null());
        command
    }

    /// Returns once its log has `ready`, and it listens.
    fn run(self, command: &mut Command, ready: &str) -> Database {
        let path = self.folder.path().join("log");
        let log = File::create(&path).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let mut process = Process(child.unwrap_or_else(|error| {
            panic!("{command:?}: {error}: run `cargo xtask test`, which installs it")
        }));
        wait_for("the database to start", || {
            let log = fs::read_to_string(&path).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "{command:?} has stopped: {log}");
            log.contains(ready).then(|| TcpStream::connect(("127.0.0.1", self.port)).ok())?
        });
        Database { process, port: self.port, folder: self.folder }
    }
}

impl Database {
    /// Its user and its database are both `postgres`.
    pub fn postgres(security: Security) -> Self {
        let programs =
            xtask::postgres_programs().expect("Postgres is not installed: run `cargo xtask test`");
        let home = Home::new(security);
        let setup = "--no-sync --no-locale --encoding=UTF8 --auth=trust --username=postgres data";
        stdout_of(&mut home.command(programs.join("initdb"), setup));
        let mut arguments = String::from("-D data -F -h 127.0.0.1 -p {port} -k {home}");
        if security == Security::Tls {
            arguments += " -l --ssl_cert_file={home}/cert.pem --ssl_key_file={home}/key.pem";
        }
        let mut server = home.command(programs.join("postgres"), &arguments);
        home.run(&mut server, "ready to accept connections")
    }

    pub fn redis(security: Security) -> Self {
        let home = Home::new(security);
        let arguments = match security {
            Security::Plain => "--port {port}",
            Security::Tls => {
                "--port 0 --tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem \
                 --tls-auth-clients no"
            }
        };
        let mut server = home.command("redis-server", arguments);
        home.run(server.args(["--bind", "127.0.0.1", "--save", ""]), "Ready to accept connections")
    }

    /// Its user is `root`, and its database `test`.
    pub fn mariadb() -> Self {
        let home = Home::new(Security::Plain);
        let data = "--no-defaults --datadir={home}/data --innodb-log-file-size=8M";
        let setup = format!("{data} --auth-root-authentication-method=normal --force");
        stdout_of(&mut home.command("mariadb-install-db", &setup));
        let arguments = format!(
            "{data} --bind-address=127.0.0.1 --port={{port}} --socket={{home}}/socket \
             --innodb-flush-log-at-trx-commit=0"
        );
        let mut server = home.command("/usr/sbin/mariadbd", &arguments);
        home.run(&mut server, "ready for connections")
    }

    pub fn mongodb() -> Self {
        let home = Home::new(Security::Plain);
        let arguments = "--dbpath {home} --bind_ip 127.0.0.1 --port {port} --nounixsocket";
        let mut server = home.command(root().join("target/mongod"), arguments);
        // It is installed in a cache that other users may not reach.
        home.run(server.uid(0).gid(0), "Waiting for connections")
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}

impl Drop for Database {
    /// Postgres takes `SIGINT` to end its children and free its shared memory. The others are killed.
    fn drop(&mut self) {
        if self.folder.path().join("data/postmaster.pid").exists() {
            self.process.signal(Signal::INT);
            let _ = self.process.0.wait();
        }
    }
}
