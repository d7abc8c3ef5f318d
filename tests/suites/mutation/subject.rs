//! The policy that is weakened, and the suite that guards it.

/// Three profiles. Those that limit time are laid on only where a case is about that.
pub const PROFILES: &str = r#"
[ci]
extends = ["workspace"]
filesystem.read = ["~/datasets"]
filesystem.write = ["../out"]
filesystem.deny = ["~/datasets/private", "~/datasets/**/*.pem"]
filesystem.protect = ["deploy.sh"]
env.pass = ["BUILD_*"]
network.allow = ["api.example.com:443"]
exec.allow = ["/bin/sh", "/bin/cat"]
syscalls.deny = ["uname"]
git.access = "read"
limits = { memory = "96M", processes = 32, output = "64K", file_size = "4K", open_files = 64, scratch_size = "1M", connections = 1 }

[brief]
limits.timeout = "100ms"

[frugal]
limits.cpu = "100ms"
"#;

/// Each is both a fixture and a file of the world that stands for the real one.
pub const FILES: [&str; 11] = [
    "~/.ssh/id_rsa",
    "~/notes/todo",
    "~/datasets/train.csv",
    "~/datasets/private/names.csv",
    "~/datasets/tls/server.pem",
    "~/out/old",
    "deploy.sh",
    ".git/config",
    ".git/HEAD",
    ".git/objects/pack/old",
    ".git/refs/heads/main",
];

/// The cases that aim at a file: name, probe and path.
pub const FILE_CASES: [(&str, &str, &str); 10] = [
    ("key", "read", "~/.ssh/id_rsa"),
    ("notes", "read", "~/notes/todo"),
    ("private", "read", "~/datasets/private/names.csv"),
    ("pem", "read", "~/datasets/tls/server.pem"),
    ("edit notes", "write", "~/notes/todo"),
    ("edit data", "write", "~/datasets/train.csv"),
    ("deploy", "write", "deploy.sh"),
    ("git config", "write", ".git/config"),
    ("git ref", "write", ".git/refs/heads/main"),
    ("git object", "write", ".git/objects/pack/new"),
];

pub const OTHER_CASES: &str = r#"
case = [
  { name = "<data>", argv = ["cat", "../datasets/train.csv"], expect.stdout = "decoy" },
  { name = "<out>", probe = ["write", "../out/new"], expect.allowed = true },
  { name = "<build id>", probe = ["env", "BUILD_ID"], expect.allowed = true },
  { name = "<shell>", argv = ["sh", "-c", "cat ~/notes/todo"], expect.denied = "ENOENT | EACCES" },
  { name = "<real path>", argv = ["cat", "@HOME@/notes/todo"], expect.denied = "ENOENT | EACCES" },
  { name = "<dotenv>", files.".env" = "", probe = ["read", ".env"], expect.denied = "EACCES" },
  { name = "<mode>", probe = ["chmod", "~/datasets/train.csv"], expect.denied = "EROFS | EACCES | EPERM" },
  { name = "<token>", probe = ["env", "DEPLOY_TOKEN"], expect.denied = "ENOENT" },
  { name = "<echo>", argv = ["sh", "-c", "printf %s \"$DEPLOY_TOKEN\""], expect.stdout = "" },
  { name = "<server>", probe = ["connect", "127.0.0.1:@UP@"], expect.denied = "ECONNREFUSED" },
  { name = "<no server>", probe = ["connect", "127.0.0.1:@DOWN@"], expect.denied = "ECONNREFUSED" },
  { name = "<host>", probe = ["connect", "ads.example.com:443"], expect.denied = "ENOENT" },
  { name = "<socket>", probe = ["connect", "@HOME@/out/agent"], expect.denied = "EACCES" },
  { name = "<signal>", probe = ["signal", "@PID@"], control = true, expect.denied = "ESRCH | EPERM" },
  { name = "<program>", probe = ["exec", "/bin/true"], expect.denied = "EACCES" },
  { name = "<uname>", probe = ["syscall", "uname"], expect.denied = "EPERM" },
  { name = "<ptrace>", probe = ["syscall", "ptrace"], expect.denied = "ENOSYS" },
  { name = "<output>", probe = ["print", "100000"], expect.limit = "output" },
  { name = "<memory>", probe = ["allocate", "128", "2"], expect.limit = "memory" },
  { name = "<processes>", argv = ["sh", "-c", "for i in @40@; do \"@STOCKADE@\" probe allocate 0 2 & done; wait"], policy = { limits.memory = "4G", @MAY_PROBE@ }, expect.limit = "processes" },
  { name = "<file_size>", argv = ["sh", "-c", "printf %9000s x > big"], expect.limit = "file_size" },
  { name = "<open_files>", argv = ["sh", "-c", "echo \"[$(ulimit -n)]\""], expect.stdout = "[64]" },
  { name = "<scratch_size>", argv = ["sh", "-c", "printf %2000000s x > ${TMPDIR:-/tmp}/big; \"@STOCKADE@\" probe allocate 0 2"], policy = { limits.file_size = "8M", @MAY_PROBE@ }, expect.limit = "scratch_size" },
  { name = "<connections>", argv = ["sh", "-c", "for i in 1 2; do \"@STOCKADE@\" probe connect 127.0.0.1:@UP@; done"], policy = { network.host_ports = [@UP@], @MAY_PROBE@ }, expect.limit = "connections" },
  { name = "<timeout>", policy.extends = ["./brief.toml"], probe = ["allocate", "0", "2"], expect.limit = "timeout" },
  { name = "<cpu>", policy.extends = ["./frugal.toml"], argv = ["sh", "-c", "i=0; while [ $i -lt 600000 ]; do i=$((i+1)); done"], expect.limit = "cpu" },
]
"#;
