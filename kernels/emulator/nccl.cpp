// A libnccl.so.2 over local sockets, with NCCL's rules and none of its buffers.
//
// - There are no tags. A send pairs with the peer's next receive, and must agree in count and type.
// - A send holds its stream until that receive runs. Only the transfers of one group run at once.
// - Joining and launching are over only once ncclCommGetAsyncError has said so.
// - After a failure a transfer hangs, until its communicator is aborted.
// - That abort takes over half a second, and a process that ends before it is over crashes.
//
// With EMULATED_NCCL_FAULT=n, a communicator's nth group fails. With 0 its join does. With
// EMULATED_NCCL_DEATH=n, the process dies there.

#include "queue.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>

enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_USAGE = 5, REMOTE_ERROR, IN_PROGRESS };
enum Type { I64 = 4, F16 = 6, F32 = 7, BF16 = 9 };
enum Kind { SEND, RECEIVE, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER };

struct Id {
    char name[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Op {
    Kind kind;
    const char* source;
    char* target;
    uint64_t count;
    int type, peer;
    uint64_t bytes() const { return count * (type == I64 ? 8 : type == F32 ? 4 : 2); }
};

// None is ever freed, so that no thread outlives one.
struct Comm {
    int rank, size;
    // By peer: the socket that this rank's tensors go out on, and the one that the peer's come in on.
    std::map<int, int> out, in;
    std::atomic<int> state = IN_PROGRESS, is_aborted;
    int groups;
    std::function<int()> launch;
};

static thread_local struct {
    bool is_open;
    Comm* comm;
    Stream* stream;
    std::vector<Op> ops;
} group;

#define REQUIRE(holds) \
    if (!(holds)) return fprintf(stderr, "emulator: %s needs %s\n", __func__, #holds), INVALID_USAGE

static bool is_planned(const char* fault, int number) { return getenv(fault) && atoi(getenv(fault)) == number; }

// The transfers that hang, and the aborts that are under way.
static struct Unfinished {
    std::atomic<int> count;
    ~Unfinished() {
        if (count) fprintf(stderr, "emulator: the process ended while NCCL was at work\n"), _exit(70);
    }
} unfinished;

static bool fail(Comm* comm, Result result) {
    comm->state = result;
    unfinished.count++;
    while (!comm->is_aborted) usleep(1000);
    return unfinished.count--, false;
}

static bool await(Comm* comm, int socket, short event) {
    for (pollfd own{socket, event}; !comm->is_aborted;) {
        if (poll(&own, 1, 5) > 0) return true;
    }
    return false;
}

static bool move(Comm* comm, int socket, short way, const void* start, size_t bytes) {
    for (char* at = (char*)start; bytes;) {
        if (!await(comm, socket, way)) return false;
        ssize_t moved = way == POLLOUT ? send(socket, at, bytes, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(socket, at, bytes, 0);
        if (moved < 0 && errno == EAGAIN) continue;
        if (moved <= 0) return fail(comm, REMOTE_ERROR);
        at += moved, bytes -= moved;
    }
    return true;
}

// The receiver speaks first, so that nothing is buffered. `whole` is the op that this is a part of.
static bool transfer(Comm* comm, Op op, Kind whole) {
    uint64_t own[] = {op.count, uint64_t(op.type), uint64_t(whole == RECEIVE ? SEND : whole)}, theirs[3];
    int socket = (op.kind == SEND ? comm->out : comm->in).at(op.peer);
    if (op.kind == RECEIVE) return move(comm, socket, POLLOUT, own, sizeof own) && move(comm, socket, POLLIN, op.target, op.bytes());
    if (!move(comm, socket, POLLIN, theirs, sizeof theirs)) return false;
    if (memcmp(own, theirs, sizeof own)) return fprintf(stderr, "emulator: a send and its receive differ\n"), fail(comm, INVALID_USAGE);
    return move(comm, socket, POLLOUT, op.source, op.bytes());
}

static void exchange(Comm* comm, const std::vector<Op>& ops, Kind whole) {
    std::map<std::pair<int, Kind>, std::vector<Op>> queues;
    for (Op op : ops) queues[{op.peer, op.kind}].push_back(op);
    std::vector<std::jthread> threads;
    for (auto& queue : queues) {
        threads.emplace_back([&, own = &queue.second] {
            for (Op op : *own) transfer(comm, op, whole);
        });
    }
}

// Each partial sum is rounded to the type, as on a ring.
static void add(int type, char* total, const char* term, uint64_t count) {
    for (uint64_t at = 0; at < count; at++) {
        if (type == F32) ((float*)total)[at] += ((float*)term)[at];
        if (type == F16) ((_Float16*)total)[at] += ((_Float16*)term)[at];
        if (type != BF16) continue;
        auto widen = [&](const char* own) { return std::bit_cast<float>(uint32_t(((uint16_t*)own)[at]) << 16); };
        uint32_t bits = std::bit_cast<uint32_t>(widen(total) + widen(term));
        ((uint16_t*)total)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

static void collect(Comm* comm, Op op) {
    uint64_t bytes = op.bytes();
    std::vector<char> all(bytes * comm->size);
    std::vector<Op> parts;
    for (int peer = 0; peer < comm->size; peer++) {
        const char* source = op.source + (op.kind == REDUCE_SCATTER ? peer * bytes : 0);
        if (peer == comm->rank) memcpy(&all[peer * bytes], source, bytes);
        for (Kind kind : {SEND, RECEIVE}) {
            if (peer != comm->rank) parts.push_back({kind, source, &all[peer * bytes], op.count, op.type, peer});
        }
    }
    exchange(comm, parts, op.kind);
    for (int peer = 1; peer < comm->size && op.kind != ALL_GATHER; peer++) add(op.type, &all[0], &all[peer * bytes], op.count);
    memcpy(op.target, &all[0], op.kind == ALL_GATHER ? all.size() : bytes);
}

static void join(Comm* comm, Id id) {
    auto address = [&](int rank) {
        sockaddr_un own{AF_UNIX};
        return snprintf(own.sun_path + 1, 100, "%.60s-%d", id.name, rank), own;
    };
    int door = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockaddr_un own = address(comm->rank);
    if (is_planned("EMULATED_NCCL_FAULT", 0) || bind(door, (sockaddr*)&own, sizeof own) || listen(door, 256)) return comm->state = SYSTEM_ERROR, void();
    for (int peer = 0; peer < comm->size; peer++) {
        sockaddr_un theirs = address(peer);
        int out = comm->out[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        while (!comm->is_aborted && connect(out, (sockaddr*)&theirs, sizeof theirs)) usleep(1000);
        move(comm, out, POLLOUT, &comm->rank, sizeof(int));
    }
    for (int left = comm->size, peer; left && await(comm, door, POLLIN); left--) {
        int in = accept4(door, nullptr, nullptr, SOCK_CLOEXEC);
        if (move(comm, in, POLLIN, &peer, sizeof peer)) comm->in[peer] = in;
    }
    close(door);
    if (!comm->is_aborted) comm->state = SUCCESS;
}

static int post(Comm* comm, Stream* stream, Op op) {
    REQUIRE(group.is_open && !comm->is_aborted && !comm->launch && comm->state != IN_PROGRESS);
    REQUIRE(group.ops.empty() || (group.comm == comm && group.stream == stream && (op.kind > RECEIVE) == (group.ops[0].kind > RECEIVE)));
    REQUIRE(op.count > 0 && op.peer < comm->size && op.peer != comm->rank);
    group.comm = comm, group.stream = stream;
    return group.ops.push_back(op), SUCCESS;
}

extern "C" {

int ncclGetVersion(int* version) { return *version = 22809, SUCCESS; }
const char* ncclGetLastError(Comm*) { return "an emulated fault"; }

int ncclGetUniqueId(Id* id) {
    return *id = {}, snprintf(id->name, sizeof id->name, "emulated-nccl-%d-%u", getpid(), std::random_device()()), SUCCESS;
}

int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, Config* config) {
    REQUIRE(config->magic == 0xcafebeef && !config->blocking && rank < size);
    std::thread(join, *comm = new Comm{rank, size}, id).detach();
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Comm* comm, int* state) {
    REQUIRE(!comm->is_aborted);
    *state = comm->launch ? IN_PROGRESS : comm->state.load();
    if (auto launch = std::move(comm->launch); launch && launch()) comm->state = CUDA_ERROR;
    return comm->launch = nullptr, SUCCESS;
}

int ncclCommAbort(Comm* comm) {
    bool has_joined = comm->state != IN_PROGRESS;
    bool has_failed = has_joined && comm->state != SUCCESS;
    unfinished.count++, comm->is_aborted = true;
    for (int peer = 0; has_joined && peer < int(comm->in.size()); peer++) {
        shutdown(comm->in.at(peer), SHUT_RDWR), shutdown(comm->out.at(peer), SHUT_RDWR);
    }
    if (has_failed) usleep(600000);
    return unfinished.count--, SUCCESS;
}

int ncclGroupStart() {
    REQUIRE(!group.is_open);
    return group = {true}, SUCCESS;
}

int ncclGroupEnd() {
    group.is_open = false;
    REQUIRE(!group.ops.empty());
    auto [_, comm, stream, ops] = group;
    std::vector<Range> touched;
    for (Op op : ops) {
        if (op.source) touched.push_back({uint64_t(op.source), op.bytes() * (op.kind == REDUCE_SCATTER ? comm->size : 1)});
        if (op.target) touched.push_back({uint64_t(op.target), op.bytes() * (op.kind == ALL_GATHER ? comm->size : 1)});
    }
    auto work = [comm, ops, number = ++comm->groups] {
        if (is_planned("EMULATED_NCCL_DEATH", number)) usleep(300000), _exit(9);
        if (is_planned("EMULATED_NCCL_FAULT", number)) return void(fail(comm, SYSTEM_ERROR));
        if (ops[0].kind <= RECEIVE) return exchange(comm, ops, SEND);
        for (Op op : ops) collect(comm, op);
    };
    const char* what = ops[0].kind <= RECEIVE ? "NCCL groups" : "NCCL collectives";
    comm->launch = [=] { return enqueue_blocking(stream, what, touched, work); };
    return IN_PROGRESS;
}

int ncclSend(const char* source, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return post(comm, stream, {SEND, source, nullptr, count, type, peer});
}

int ncclRecv(char* target, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return post(comm, stream, {RECEIVE, nullptr, target, count, type, peer});
}

int ncclAllReduce(const char* source, char* target, size_t count, int type, int op, Comm* comm, Stream* stream) {
    REQUIRE(op == 0 && type != I64);
    return post(comm, stream, {ALL_REDUCE, source, target, count, type, -1});
}

int ncclReduceScatter(const char* source, char* target, size_t count, int type, int op, Comm* comm, Stream* stream) {
    REQUIRE(op == 0 && type != I64);
    return post(comm, stream, {REDUCE_SCATTER, source, target, count, type, -1});
}

int ncclAllGather(const char* source, char* target, size_t count, int type, Comm* comm, Stream* stream) {
    return post(comm, stream, {ALL_GATHER, source, target, count, type, -1});
}
}
