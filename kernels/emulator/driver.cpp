// A libcuda.so.1 whose GPUs are the host, and stricter than real ones.
//
// - Work runs as late as it may: when the host waits for it, or for work that follows it by an event.
//   Only a transfer between processes starts by itself, and it holds up all that follows it.
// - Two streams that touch one allocation with no event between them are refused.
// - A GPU refuses the host's pointers, and the other GPU's.
// - A kernel is loaded at its first launch. That waits for the GPU's transfers between processes, and
//   meanwhile no other thread can enter a context.
// - New memory is NaN, and ends at a guard page.
//
// EMULATED_GPUS (2), EMULATED_MIB (4096) and EMULATED_CUDA (13000) describe the machine. With EMULATED_IDLE=1 it
// checks and counts work as ever, but skips all that is large, so results mean nothing.

#include "queue.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>

enum Status { OK, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };

// For each stream, how much of its work comes before some point.
using Clock = std::map<Stream*, uint64_t>;
using Time = std::chrono::steady_clock::time_point;

struct Context {
    int gpu;
    uint64_t used;
    // Those with work since the host last waited for the whole GPU.
    std::set<Stream*> streams;
};

struct Stream {
    Context* context;
    Clock clock;
    std::deque<std::function<void()>> pending;
    // How much of its work has run, and how much the host has waited for.
    uint64_t done, seen;
};

struct Event {
    Context* context;
    bool is_timed;
    Stream* stream;
    Clock clock;
    std::shared_ptr<Time> time;
};

struct Allocation {
    uint64_t bytes;
    // -1 for pinned memory.
    int gpu;
    Stream* last_user;
    uint64_t last_use;
};

struct Function {
    std::string name;
    Context* context;
    size_t parameter_bytes, most_threads;
    void (*launch)(const char*, unsigned, unsigned);
    bool is_loaded;
};

struct Module {
    Context* context;
    void* library;
    std::map<std::string, Function> functions;
};

static long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

static const uint64_t PAGE = sysconf(_SC_PAGESIZE), CAPACITY = setting("EMULATED_MIB", 4096) << 20;
static const bool IS_IDLE = setting("EMULATED_IDLE", 0);
static std::recursive_mutex mutex;
static std::map<int, Context> contexts;
static std::map<uint64_t, Allocation> allocations;
static thread_local std::vector<Context*> current;
static std::atomic<int> loading;
// The places in their streams of the blocking work that has not ended. Its threads may outlive main.
static auto& blocking = *new std::set<std::pair<Stream*, uint64_t>>;

static struct Counts : std::map<std::string, long> {
    ~Counts() {
        FILE* file = getenv("EMULATOR_COUNTS") ? fopen(getenv("EMULATOR_COUNTS"), "w") : nullptr;
        if (!file) return;
        for (auto& [what, times] : *this) fprintf(file, "%ld %s\n", times, what.c_str());
        fclose(file);
    }
} counts;

#define LOCK std::lock_guard guard(mutex)
#define REQUIRE(holds, status) \
    if (!(holds)) return fprintf(stderr, "emulator: %s needs %s\n", __func__, #holds), status
#define IN_CONTEXT \
    LOCK;          \
    REQUIRE(!current.empty(), INVALID_VALUE)
#define ON_STREAM(stream) \
    IN_CONTEXT;           \
    REQUIRE(stream->context == current.back(), INVALID_VALUE)

void count(const char* what) {
    LOCK;
    counts[what]++;
}

static Allocation* holder(uint64_t address, uint64_t bytes) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    auto& [start, allocation] = *--after;
    return address + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

static void run_until(Stream* stream, uint64_t end) {
    for (; stream->done < end; stream->done++, stream->pending.pop_front()) stream->pending.front()();
}

static bool is_blocked(Clock& clock) {
    return std::any_of(blocking.begin(), blocking.end(), [&](auto own) { return clock.count(own.first) && own.second <= clock[own.first]; });
}

// The caller holds the mutex once.
static void outlast_blocking_work(Clock& clock) {
    while (is_blocked(clock)) mutex.unlock(), usleep(100), mutex.lock();
}

// Waits for a stream are always counted, and others only if there was work to wait for.
static int host_waits(Clock clock, bool is_for_stream = false) {
    outlast_blocking_work(clock);
    bool blocks = false;
    for (auto [stream, end] : clock) {
        blocks |= stream->done < end;
        run_until(stream, end);
        stream->seen = std::max(stream->seen, end);
    }
    if (is_for_stream || blocks) count(is_for_stream ? "stream waits" : "other waits");
    return OK;
}

int enqueue(Stream* stream, const char* what, const std::vector<Range>& touched, std::function<void()> work) {
    ON_STREAM(stream);
    auto refuse = [&](const char* why) { return fprintf(stderr, "emulator: %s %s\n", what, why), ILLEGAL_ADDRESS; };
    for (Range range : touched) {
        Allocation* own = holder(range.address, range.bytes);
        if (!own) return refuse("touches memory that no allocation holds");
        if (own->gpu != (range.gpu < 0 ? stream->context->gpu : range.gpu)) return refuse("touches another device's memory");
        if (own->last_user && std::max(stream->clock[own->last_user], own->last_user->seen) < own->last_use) {
            return refuse("races with another stream");
        }
    }
    stream->clock[stream]++;
    for (Range range : touched) {
        Allocation* own = holder(range.address, range.bytes);
        own->last_user = stream, own->last_use = stream->clock[stream];
    }
    auto is_large = [](Range range) { return holder(range.address, range.bytes)->bytes > 4096; };
    if (IS_IDLE && std::any_of(touched.begin(), touched.end(), is_large)) work = [] {};
    stream->pending.push_back(std::move(work));
    stream->context->streams.insert(stream);
    count(what);
    return OK;
}

int enqueue_blocking(Stream* stream, const char* what, const std::vector<Range>& touched, std::function<void()> work) {
    LOCK;
    Clock before = stream->clock;
    if (int status = enqueue(stream, what, touched, [] {})) return status;
    auto place = blocking.emplace(stream, stream->clock[stream]).first;
    std::thread([=]() mutable {
        {
            LOCK;
            outlast_blocking_work(before);
            for (auto [other, end] : before) run_until(other, end);
        }
        work();
        LOCK;
        blocking.erase(place);
    }).detach();
    return OK;
}

static void load(Function* function) {
    LOCK;
    if (std::exchange(function->is_loaded, true)) return;
    Clock transfers;
    for (auto [stream, place] : blocking) {
        if (stream->context == function->context) transfers[stream] = place;
    }
    if (transfers.empty()) return;
    loading++, outlast_blocking_work(transfers), loading--;
}

static uint64_t allocate(uint64_t bytes, int gpu) {
    uint64_t pages = (bytes + PAGE - 1) / PAGE * PAGE;
    char* guard = (char*)mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) + pages;
    mprotect(guard, PAGE, PROT_NONE);
    char* start = guard - (bytes + 63) / 64 * 64;
    if (!IS_IDLE) memset(start, 0xff, std::min<uint64_t>(bytes, 1 << 20));
    allocations[uint64_t(start)] = {bytes, gpu, nullptr, 0};
    count("allocations");
    return uint64_t(start);
}

static int release(uint64_t address) {
    Allocation own = allocations.at(address);
    if (own.last_user && own.last_user->seen < own.last_use) {
        fprintf(stderr, "emulator: memory was freed while a stream may still use it\n");
        abort();
    }
    if (own.gpu >= 0) contexts[own.gpu].used -= own.bytes;
    munmap((void*)(address / PAGE * PAGE), (own.bytes + PAGE - 1) / PAGE * PAGE + PAGE);
    allocations.erase(address);
    return OK;
}

static int copy(Stream* stream, const char* what, uint64_t to, uint64_t from, size_t bytes, std::vector<Range> touched) {
    return enqueue(stream, what, touched, [=] { memcpy((void*)to, (void*)from, bytes); });
}

// Pageable memory makes a real copy slow and all but synchronous, so tests count those apart.
static bool is_pinned(const void* host, size_t bytes) {
    LOCK;
    return holder(uint64_t(host), bytes) && holder(uint64_t(host), bytes)->gpu < 0;
}

extern "C" {

int cuDeviceGetCount(int* gpus) { return *gpus = setting("EMULATED_GPUS", 2), OK; }

int cuInit(unsigned) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return setting("EMULATED_GPUS", 2) == 0 || (visible && !*visible) ? NO_DEVICE : OK;
}

int cuDriverGetVersion(int* version) { return *version = setting("EMULATED_CUDA", 13000), OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < setting("EMULATED_GPUS", 2) ? OK : INVALID_VALUE; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Emulated GPU"), OK; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, device, 16), OK; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = CAPACITY, OK; }
int cuDeviceCanAccessPeer(int* can, int, int) { return *can = 1, OK; }
int cuCtxEnablePeerAccess(Context*, unsigned) { return OK; }

// With one multiprocessor, kernels have to loop over their grids even at small sizes.
int cuDeviceGetAttribute(int* value, int attribute, int) {
    const std::map<int, int> known = {{16, 1}, {75, 9}, {76, 0}};
    return *value = known.at(attribute), OK;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
    LOCK;
    return (*context = &contexts[device])->gpu = device, OK;
}

int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxSetCurrent(Context* context) { return current = {context}, OK; }
int cuCtxPopCurrent_v2(Context** context) { return *context = current.back(), current.pop_back(), OK; }

int cuCtxPushCurrent_v2(Context* context) {
    while (loading) usleep(100);
    return current.push_back(context), OK;
}

int cuCtxSynchronize() {
    IN_CONTEXT;
    Clock all;
    for (Stream* stream : current.back()->streams) {
        for (auto [other, end] : stream->clock) all[other] = std::max(all[other], end);
    }
    host_waits(all);
    return std::erase_if(current.back()->streams, [](Stream* own) { return own->seen == own->clock[own]; }), OK;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    IN_CONTEXT;
    return *free = CAPACITY - current.back()->used, *total = CAPACITY, OK;
}

int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes > 0, INVALID_VALUE);
    if (bytes > CAPACITY - current.back()->used) return OUT_OF_MEMORY;
    current.back()->used += bytes;
    return *address = allocate(bytes, current.back()->gpu), OK;
}

int cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(bytes > 0 && flags == 1, INVALID_VALUE);
    return *address = allocate(bytes, -1), OK;
}

int cuMemFree_v2(uint64_t address) {
    IN_CONTEXT;
    return release(address);
}

int cuMemFreeHost(uint64_t address) { return cuMemFree_v2(address); }

int cuStreamCreate(Stream** stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 1, INVALID_VALUE);
    return *stream = new Stream{current.back()}, OK;
}

// Its work still runs, and clocks still name it.
int cuStreamDestroy_v2(Stream*) { return OK; }

int cuStreamSynchronize(Stream* stream) {
    ON_STREAM(stream);
    return host_waits(stream->clock, true);
}

int cuStreamQuery(Stream* stream) {
    ON_STREAM(stream);
    return is_blocked(stream->clock) ? NOT_READY : host_waits(stream->clock);
}

int cuEventCreate(Event** event, unsigned flags) {
    IN_CONTEXT;
    return *event = new Event{current.back(), !(flags & 2)}, OK;
}

int cuEventDestroy_v2(Event* event) { return delete event, OK; }

int cuEventRecord(Event* event, Stream* stream) {
    ON_STREAM(stream);
    REQUIRE(event->context == stream->context, INVALID_VALUE);
    auto time = event->time = std::make_shared<Time>();
    enqueue(stream, "events", {}, [time] { *time = std::chrono::steady_clock::now(); });
    return event->stream = stream, event->clock = stream->clock, OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ON_STREAM(stream);
    for (auto [other, end] : event->clock) stream->clock[other] = std::max(stream->clock[other], end);
    Stream* other = event->stream;
    return enqueue(stream, "follows", {}, [other, end = event->clock.at(other)] { run_until(other, end); });
}

int cuEventSynchronize(Event* event) {
    LOCK;
    return host_waits(event->clock);
}

int cuEventQuery(Event* event) {
    LOCK;
    return event->stream->seen < event->clock.at(event->stream) ? NOT_READY : OK;
}

int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    REQUIRE(start->is_timed && end->is_timed && !cuEventQuery(start) && !cuEventQuery(end), NOT_READY);
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), OK;
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, Stream* stream) {
    return enqueue(stream, "fills", {{address, bytes}}, [=] { memset((void*)address, value, bytes); });
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, Stream* stream) {
    return copy(stream, "copies", to, from, bytes, {{to, bytes}, {from, bytes}});
}

int cuMemcpyPeerAsync(uint64_t to, Context* target, uint64_t from, Context* source, size_t bytes, Stream* stream) {
    return copy(stream, "peer copies", to, from, bytes, {{to, bytes, target->gpu}, {from, bytes, source->gpu}});
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t bytes, Stream* stream) {
    return copy(stream, is_pinned(from, bytes) ? "uploads" : "pageable copies", to, uint64_t(from), bytes, {{to, bytes}});
}

int cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, Stream* stream) {
    return copy(stream, is_pinned(to, bytes) ? "downloads" : "pageable copies", uint64_t(to), from, bytes, {{from, bytes}});
}

// The image is the emulated NVRTC's: a length, and then a shared library.
int cuModuleLoadData(Module** module, const uint64_t* image) {
    IN_CONTEXT;
    static std::map<std::string, void*> libraries;
    void*& library = libraries[std::string((const char*)(image + 1), *image)];
    if (!library) {
        int file = memfd_create("kernels", 0);
        REQUIRE(write(file, image + 1, *image) == ssize_t(*image), INVALID_VALUE);
        library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    }
    REQUIRE(library, INVALID_VALUE);
    return *module = new Module{current.back(), library}, OK;
}

int cuModuleUnload(Module* module) { return delete module, OK; }

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    LOCK;
    struct Entry {
        size_t parameter_bytes, most_threads;
        void (*launch)(const char*, unsigned, unsigned);
    }* entry = (Entry*)dlsym(module->library, (std::string("entry_") + name).c_str());
    REQUIRE(entry, NOT_FOUND);
    module->functions.insert({name, {name, module->context, entry->parameter_bytes, entry->most_threads, entry->launch}});
    return *function = &module->functions[name], OK;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream* stream, void** list, void** extra) {
    REQUIRE(function->context == stream->context, INVALID_VALUE);
    REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && shared == 0 && !list, INVALID_VALUE);
    REQUIRE(blocks > 0 && blocks < 1u << 31 && threads > 0 && threads <= function->most_threads && threads % 32 == 0, INVALID_VALUE);
    REQUIRE(extra[0] == (void*)1 && extra[2] == (void*)2 && !extra[4], INVALID_VALUE);
    size_t bytes = *(size_t*)extra[3];
    REQUIRE(bytes == function->parameter_bytes && bytes <= 4096, INVALID_VALUE);
    std::vector<uint64_t> words((uint64_t*)extra[1], (uint64_t*)extra[1] + bytes / 8);
    std::vector<Range> touched;
    // Sizes and floats are smaller than any address, and doubles are larger.
    for (uint64_t word : words) {
        if (word >> 36 && !(word >> 56)) touched.push_back({word, 1});
    }
    load(function);
    auto launch = function->launch;
    return enqueue(stream, function->name.c_str(), touched, [=] { launch((const char*)words.data(), blocks, threads); });
}
}
