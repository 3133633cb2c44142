//! Real programs replay exactly: with the same registers at every event, and the same memory.
//!
//! `TRIPLINE_RECORDINGS` is how often each is recorded.

use super::*;
use crate::guests::{cache, has_guests};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

fn recordings() -> u64 {
    repeats("TRIPLINE_RECORDINGS", 1)
}

/// Replays the recording in `scratch` as it is, and then in translated code with a check on every read and write.
fn assert_replays(scratch: &Scratch) {
    replay(&scratch.path("tripline.rec"), &["session", "-e", "run"]).clean();
    replay(&scratch.path("tripline.rec"), &["watch", "mem:0x10000/4096:rw", "--wide", "replay"]).clean();
}

/// Records `script`, after `setup` has run once, and replays it.
fn replays_exactly(tools: &[&str], setup: &str, script: &str) {
    if !has_time("recording a real program") || !has_tools(tools) {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(setup);
    for _ in 0..recordings() {
        let ran = Run::of(&mut record(&scratch, &[], &["sh", "-ec", script]));
        assert_eq!(ran.status, 0, "{ran:#?}");
        assert_replays(&scratch);
    }
}

#[test]
fn python_with_threads() {
    let program = "
import hashlib, random, threading, time
rows = {}
def work(n):
    for i in range(60000):
        rows[random.random()] = (n, time.time(), str(i) * 3)
    hashlib.sha256(random.randbytes(4 << 20)).digest()
threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(len(rows))";
    replays_exactly(
        &["/usr/bin/python3"],
        &format!("cat >work.py <<'END'{program}\nEND"),
        "/usr/bin/python3 work.py",
    );
}

#[test]
fn perl() {
    replays_exactly(
        &["perl"],
        "",
        r#"perl -e '$h{rand()} = time for 1..100000; print((keys %h)[0], `date`)'"#,
    );
}

#[test]
fn git() {
    let script = "rm -rf repo; git init -q repo; cd repo; cp ../*.c .; git add .
        git -c user.name=t -c user.email=t@example.org commit -qm first; git gc -q; git log --stat; git grep -c main";
    replays_exactly(&["git"], "cp $SRC/*.c .", script);
}

#[test]
fn sqlite() {
    let sql = "pragma journal_mode=wal; pragma mmap_size=10000000; create table t(a, b);
        insert into t select random(), datetime() from generate_series(1, 50000);
        create index i on t(a); select max(a) from t";
    replays_exactly(&["sqlite3"], "", &format!("rm -f db*; sqlite3 db '{sql}'"));
}

#[test]
fn xz_with_two_threads() {
    replays_exactly(&["xz"], "seq 400000 >input", "xz -T2 -2 --block-size=300000 <input >output");
}

#[test]
fn node() {
    let program = "let sum = 0; for (let i = 0; i < 2e6; i++) sum += [Math.random(), i].map(x => x * 2)[0];
        require(`fs`).readFile(`/etc/passwd`, () => setTimeout(() => console.log(sum, Date.now()), 10))";
    replays_exactly(&["node"], "", &format!("node -e '{program}'"));
}

#[test]
fn java() {
    let program = "public class Work { static long sum; public static void main(String[] a) throws Exception {
        Runnable job = () -> {
            for (int i = 0; i < 500000; i++) sum += Long.toString(System.identityHashCode(new int[9])).length();
        };
        Thread other = new Thread(job); other.start(); job.run(); other.join();
        System.out.println(sum + System.nanoTime()); } }";
    replays_exactly(
        &["java", "javac"],
        &format!("echo '{program}' >Work.java; javac Work.java"),
        "java -Xmx64m Work",
    );
}

#[test]
fn go_with_threads() {
    let program = r#"package main
import ("fmt"; "sync"; "time")
func main() {
    var all sync.WaitGroup; results := make(chan int, 4)
    for n := 0; n < 4; n++ { all.Add(1); go func() { defer all.Done(); rows := map[int][]byte{}
        for i := 0; i < 300000; i++ { rows[i%9000] = make([]byte, 64+time.Now().Second()%2) }
        for key := range rows { results <- key; break } }() }
    all.Wait(); fmt.Println(<-results)
}"#;
    replays_exactly(&["go"], &format!("echo '{program}' >work.go; go build work.go"), "./work");
}

#[test]
fn rust_with_threads() {
    let program = r#"fn main() {
    let rows = std::sync::Mutex::new(std::collections::HashMap::new());
    let (sender, receiver) = std::sync::mpsc::sync_channel(8);
    std::thread::scope(|scope| for n in 0..3 {
        let (rows, sender) = (&rows, sender.clone());
        scope.spawn(move || {
            for i in 0..300000 { rows.lock().unwrap().insert(i % 5000, format!("{n}{i}")); }
            sender.send(std::time::Instant::now())
        });
    });
    println!("{:?} {:?}", receiver.recv(), rows.lock().unwrap().iter().next());
}"#;
    replays_exactly(&["rustc"], &format!("echo '{program}' >work.rs; rustc -O work.rs"), "./work");
}

#[test]
fn make_with_its_compilers() {
    let setup = "cp $SRC/common.h $SRC/hunt.c $SRC/overflow.c $SRC/threads.c .
        echo 'all: hunt overflow threads; ./overflow' >Makefile";
    replays_exactly(&["make", "gcc"], setup, "make -B -j2 CFLAGS='-O2 -w -pthread'");
}

/// Records a server while clients send it `request`, ends it with SIGTERM, and replays it.
fn server_replays_exactly(command: impl Fn(&Scratch, u16) -> Vec<String>, request: &str, answer: &str) {
    if !has_time("recording a server") || !has_guests() {
        return;
    }
    for _ in 0..recordings() {
        let (scratch, port) =
            (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        let command = command(&scratch, port);
        let server =
            Live::start(&mut record(&scratch, &[], &Vec::from_iter(command.iter().map(String::as_str))));
        eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let client = || {
            for _ in 0..250 {
                let (mut stream, mut reply) =
                    (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
                stream
                    .write_all(request.as_bytes())
                    .and_then(|()| stream.read_to_string(&mut reply))
                    .unwrap();
                assert_has(&reply, &[answer]);
            }
        };
        std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(client))));
        server.signal(nix::sys::signal::Signal::SIGTERM);
        let ran = server.finish();
        assert_eq!(ran.status, 0, "{ran:#?}");
        assert_replays(&scratch);
    }
}

#[test]
fn redis_under_load() {
    let command = |_: &Scratch, port: u16| {
        // The program is the server if it is called by that name.
        let program = format!("{}/server-redis/usr/bin/redis-check-rdb", cache());
        let script = format!("exec -a redis-server {program} --bind 127.0.0.1 --port {port}");
        vec!["bash".into(), "-c".into(), script]
    };
    let request = "INCR n\r\nLPUSH list item\r\nSPOP set\r\nSET key value PX 5\r\nBGSAVE\r\nPING\r\nQUIT\r\n";
    server_replays_exactly(command, request, "+PONG");
}

#[test]
fn nginx_under_load() {
    let command = |scratch: &Scratch, port: u16| {
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path tmp;"))
            .concat();
        scratch.write("index.html", "hello");
        scratch.write(
            "conf",
            format!(
                "daemon off; user root; worker_processes 2; pid pid; events {{}}
                http {{ access_log access; {temporary} server {{ listen 127.0.0.1:{port}; root .; }} }}"
            ),
        );
        let program = format!("{}/server-nginx/usr/sbin/nginx", cache());
        [&program, "-p", &scratch.path(""), "-e", "errors", "-c", "conf"].map(String::from).into()
    };
    server_replays_exactly(command, "GET / HTTP/1.0\r\n\r\n", "hello");
}
