//! Follows each NFS RPC from its start to its end, so that the agent soon notices a server that has
//! stopped answering. The kernel's own timeouts take minutes to show that.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{HashMap, LruHashMap},
    programs::RawTracePointContext,
};
use mountscope_abi::{
    Field, LATENCY_BUCKETS, Latency, LatencyKey, RecordKind, Rpc, Server, ServerState, Stage, Task,
    TimeoutRecord,
};

use crate::shared::{
    kernel::{Address, add, current, entry, now, offset},
    output::{Buffer, send_other},
    task,
};

/// The RPCs in flight, by the address of their `rpc_task`. If the map is full, a new RPC is not
/// counted as pending, but its reply still shows that the server is answering.
#[map]
static RPCS: HashMap<u64, Rpc> = HashMap::with_max_entries(8192, 0);

#[map]
static SERVERS: LruHashMap<Server, ServerState> = LruHashMap::with_max_entries(1024, 0);

#[map]
static LATENCIES: LruHashMap<LatencyKey, Latency> = LruHashMap::with_max_entries(2048, 0);

const TREE_DEPTH: usize = 24;
const NFS_PROGRAM: u32 = 100_003;
const AF_INET: u16 = 2;
const PF_KTHREAD: u32 = 0x20_0000;
const ETIMEDOUT: i32 = 110;
const BPF_NOEXIST: u64 = 1;
/// If an RPC starts within this time of an unanswered one's end, the server's silence is taken to
/// continue. On a soft mount, RPCs give up one after another, and each would otherwise restart it.
const SAME_SILENCE_NS: u64 = 2_000_000_000;

#[inline(always)]
fn is_nfs(rpc: Address) -> bool {
    rpc.follow(Field::RpcClient).read::<u32>(Field::ClientProgram) == NFS_PROGRAM
}

#[inline(never)]
fn read_server(rpc: Address, server: &mut Server) {
    let mut transport = rpc.follow(Field::RpcTransport);
    if transport.is_null() {
        transport = rpc.follow(Field::RpcClient).follow(Field::ClientTransport);
    }
    let socket = transport.member(Field::TransportAddress);
    [server.family, server.port] = socket.load();
    if server.family == AF_INET {
        server.address[..4].copy_from_slice(&socket.plus(4).load::<[u8; 4]>());
    } else {
        server.address = socket.plus(8).load();
    }
    server.net_ns = transport.follow(Field::TransportNet).read(Field::NetInode);
}

#[inline(always)]
fn read_key(rpc: Address) -> LatencyKey {
    let mut key = LatencyKey { server: Server::default(), procedure: [0; _] };
    read_server(rpc, &mut key.server);
    rpc.follow(Field::RpcProcedure).follow(Field::ProcedureName).copy_string(&mut key.procedure);
    key
}

#[inline(always)]
fn state_of(server: &Server) -> Option<&'static mut ServerState> {
    if SERVERS.get_ptr(server).is_none() {
        let _ = SERVERS.insert(server, ServerState::default(), BPF_NOEXIST);
    }
    entry(SERVERS.get_ptr_mut(server))
}

/// Starts following an RPC that has been waiting since `started`, unless it is followed already.
#[inline(never)]
fn follow(rpc: Address, started: u64) {
    let mut new = Rpc {
        server: Server::default(),
        started,
        task: Task::default(),
        owner: rpc.read::<u32>(Field::RpcOwner).into(),
    };
    read_server(rpc, &mut new.server);
    if current().read::<u32>(Field::TaskFlags) & PF_KTHREAD == 0 {
        task::describe_current(&mut new.task);
    }
    if RPCS.insert(rpc.0, &new, BPF_NOEXIST).is_ok()
        && let Some(state) = state_of(&new.server)
    {
        let was_answering = state.last_reply >= state.silent_since;
        if state.pending == 0 && (was_answering || started > state.last_end + SAME_SILENCE_NS) {
            state.silent_since = started.max(state.last_reply + 1);
        }
        add(&mut state.pending, 1);
    }
}

/// Starts following an RPC whose start was not seen, as when it began before the probes were
/// attached. Such an RPC comes to light only when it times out or tries to connect.
#[inline(always)]
fn adopt(rpc: Address) {
    if RPCS.get_ptr(rpc.0).is_none() {
        follow(rpc, rpc.read(Field::RpcStarted));
    }
}

#[raw_tracepoint]
fn rpc_request(ctx: RawTracePointContext) -> i32 {
    let rpc = Address(ctx.arg(0));
    if is_nfs(rpc) {
        follow(rpc, now());
    }
    0
}

#[raw_tracepoint]
fn rpc_task_end(ctx: RawTracePointContext) -> i32 {
    let rpc = Address(ctx.arg(0));
    if is_nfs(rpc) {
        end(rpc);
    }
    0
}

#[inline(always)]
fn end(rpc: Address) {
    let ended = now();
    let request = rpc.follow(Field::RpcRequest);
    let key = read_key(rpc);
    let was_answered = !request.is_null() && request.read::<u32>(Field::RequestReceived) != 0;
    let note_end = |state: &mut ServerState| {
        state.last_end = ended;
        if was_answered {
            (state.last_reply, state.silent_since) = (ended, ended);
        }
    };
    // The server's port is not always known when an RPC starts. So the server under which the RPC
    // was counted as pending can differ from the one in `key`, and both are updated.
    if let Some(followed) = entry(RPCS.get_ptr_mut(rpc.0)) {
        if let Some(state) =
            entry(SERVERS.get_ptr_mut(followed.server)).filter(|state| state.pending > 0)
        {
            note_end(state);
            add(&mut state.pending, -1);
        }
        if was_answered {
            record_latency(&key, ended - followed.started);
        }
        let _ = RPCS.remove(rpc.0);
    }
    if was_answered && let Some(state) = state_of(&key.server) {
        note_end(state);
    }
}

#[inline(never)]
fn record_latency(key: &LatencyKey, nanoseconds: u64) {
    if LATENCIES.get_ptr(key).is_none() {
        Buffer::with(|buffer| {
            LATENCIES.insert(key, &*buffer.start::<Latency>(), BPF_NOEXIST).is_ok()
        });
    }
    if let Some(latency) = entry(LATENCIES.get_ptr_mut(key)) {
        add(&mut latency.total_ns, nanoseconds as i64);
        let microseconds = nanoseconds / 1000;
        for (index, bucket) in latency.buckets.iter_mut().enumerate() {
            if microseconds >> index == 0 || index == LATENCY_BUCKETS - 1 {
                return add(bucket, 1);
            }
        }
    }
}

#[inline(always)]
fn report_timeout(rpc: Address, stage: Stage) {
    if is_nfs(rpc) {
        adopt(rpc);
        let key = read_key(rpc);
        send_other(|record| {
            *record =
                TimeoutRecord { kind: RecordKind::NfsTimeout as u32, stage: stage as u32, key }
        });
    }
}

/// Reports a minor timeout. This tracepoint gives only the transport and the request's id, so the
/// RPC is looked up in the transport's red-black tree of requests that await a reply.
#[raw_tracepoint]
fn xprt_timer(ctx: RawTracePointContext) -> i32 {
    let mut node = Address(ctx.arg(0)).follow(Field::TransportRequests);
    let wanted = ctx.arg::<u32>(1);
    for _ in 0..TREE_DEPTH {
        let found: u32 = node.container(Field::RequestNode).read(Field::RequestId);
        if node.is_null() || found == wanted {
            break;
        }
        node = Address(
            node.plus(if wanted < found {
                offset(Field::NodeLeft)
            } else {
                offset(Field::NodeRight)
            })
            .load(),
        );
    }
    report_timeout(node.container(Field::RequestNode).follow(Field::RequestTask), Stage::Minor);
    0
}

#[raw_tracepoint]
fn rpc_timeout_status(ctx: RawTracePointContext) -> i32 {
    report_timeout(Address(ctx.arg(0)), Stage::Major);
    0
}

#[raw_tracepoint]
fn rpc_call_rpcerror(ctx: RawTracePointContext) -> i32 {
    if ctx.arg::<i32>(2) == -ETIMEDOUT {
        report_timeout(Address(ctx.arg(0)), Stage::GaveUp);
    }
    0
}

/// Notices an RPC that is trying to connect. A refused connection is retried every few seconds, so
/// this finds the RPC long before any timeout would.
#[raw_tracepoint]
fn rpc_connect_status(ctx: RawTracePointContext) -> i32 {
    let rpc = Address(ctx.arg(0));
    if is_nfs(rpc) {
        adopt(rpc);
    }
    0
}
