//! The cost of queries on an open connection, compared with a server that only writes a fixed answer.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    thread,
    time::Instant,
};

use mountscope_tests::{Sandbox, encoded};

use crate::{
    client::{Client, request},
    cpu,
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const MOUNTS: usize = 10_000;
const QUESTIONS: usize = 2 * MOUNTS;

#[derive(Default)]
struct Cost {
    cpu: Samples,
    clock: Samples,
}

impl Cost {
    /// `serve` must run the client that it is given, and return the server's CPU time.
    fn measure(
        &mut self,
        client: impl FnOnce(),
        serve: impl FnOnce(Box<dyn FnOnce() + '_>) -> f64,
    ) {
        let mut clients = 0.0;
        let servers = serve(Box::new(|| {
            let started = Instant::now();
            clients = cpu::spent_on(client);
            self.clock.push(started.elapsed().as_secs_f64() * 1e6 / QUESTIONS as f64);
        }));
        self.cpu.push((clients + servers) / QUESTIONS as f64);
    }

    fn show(&self, what: &str) -> [f64; 2] {
        [
            self.cpu.show(&format!("{what}: CPU of both ends"), "µs"),
            self.clock.show("by the clock", "µs"),
        ]
    }
}

fn ask_all(mut client: Client, requests: &[Vec<u8>]) {
    requests.iter().cycle().take(QUESTIONS).for_each(|request| _ = client.ask(request));
}

fn answer_always(mut stream: UnixStream, answer: &str) {
    let mut buffer = [0; 4096];
    while stream.read(&mut buffer).unwrap() > 0 {
        stream.write_all(answer.as_bytes()).unwrap();
    }
}

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let standing = Standing::new(sandbox, MOUNTS);
    let daemon = Observer::mountscope(sandbox, &[]);
    let [checks, refs] = ["/v1/check?path=", "/v1/mounts?refs="].map(|route| {
        let ask =
            |index| request("GET", &format!("{route}{}", encoded(standing.target(index))), "");
        (0..MOUNTS).map(ask).collect::<Vec<_>>()
    });
    let answer = Client::of_daemon(sandbox).ask(&checks[0]).to_owned();
    assert!(answer.contains(r#""mounted":true"#), "{answer}");
    assert!(Client::of_daemon(sandbox).ask(&refs[0]).contains(&standing.target(1)));

    let [mut bare, mut checking, mut listing] = <[Cost; 3]>::default();
    for _ in 0..rounds {
        let (near, far) = UnixStream::pair().unwrap();
        bare.measure(
            || ask_all(Client::new(near), &checks),
            |client| {
                thread::scope(|scope| {
                    let server = scope.spawn(|| cpu::spent_on(|| answer_always(far, &answer)));
                    client();
                    server.join().unwrap()
                })
            },
        );
        for (cost, requests) in [(&mut checking, &checks), (&mut listing, &refs)] {
            let client = Client::of_daemon(sandbox);
            cost.measure(|| ask_all(client, requests), |client| daemon.spent_on(client));
        }
    }
    heading("A question on an open connection, with 10,000 mounts");
    let [bare_cpu, bare_clock] = bare.show("a bare round trip");
    for (what, cost) in [("`check`", checking), ("`refs`", listing)] {
        let [cpu, clock] = cost.show(what);
        at_most("the worse ratio", f64::max(cpu / bare_cpu, clock / bare_clock), 5.0);
    }
}
