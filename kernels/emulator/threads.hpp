// Makes CUDA C++ run on the host. A block's threads are fibres that take turns at barriers.
//
// Blocks run last first, and every other block's threads do too, so a kernel that counts on an order
// gives a wrong answer.

#include <math.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned MOST_THREADS = 1024, STACK_BYTES = 1 << 16;

[[noreturn]] static void fail(const char* why) {
    fprintf(stderr, "emulator: %s\n", why);
    abort();
}

// What __builtin_setjmp keeps. Unlike swapcontext it makes no system call, and it saves far less than setjmp.
typedef void* Place[5];

// The two builtins must not share a function. `noipa` also makes callers keep no value in a register that a jump loses.
[[noreturn]] __attribute__((noipa)) static void go_to(Place place) { __builtin_longjmp(place, 1); }

struct Barrier {
    unsigned arrived, passed;
};

struct Fibre {
    Place place;
    char* stack;
    bool is_running;
    // Any barrier that it waits at, and how often that had been passed when it came.
    const Barrier* barrier;
    unsigned passed;

    bool can_go_on() const { return is_running && !(barrier && barrier->passed == passed); }
};

static Fibre fibres[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static Place scheduler;
static const std::function<void()>* body;
static bool is_on_fibre;
static unsigned long arrivals, exits;

__attribute__((noipa)) static void yield() {
    if (!__builtin_setjmp(fibres[threadIdx.x].place)) go_to(scheduler);
}

static void serve() {
    for (;; yield()) {
        (*body)();
        fibres[threadIdx.x].is_running = false;
        exits++;
    }
}

__attribute__((noipa)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (fibres[thread].stack) go_to(fibres[thread].place);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fibres[thread].stack = new char[STACK_BYTES];
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, serve, 0);
    setcontext(&start);
}

static void meet(Barrier& barrier, unsigned threads) {
    if (!is_on_fibre) fail("a thread skipped a barrier that another reached");
    arrivals++;
    if (++barrier.arrived == threads) return void(barrier = {0, barrier.passed + 1});
    Fibre& own = fibres[threadIdx.x];
    own.barrier = &barrier, own.passed = barrier.passed;
    yield();
    own.barrier = nullptr;
}

static void run_block() {
    auto thread = [](unsigned turn) { return blockIdx.x % 2 ? blockDim.x - 1 - turn : turn; };
    unsigned long earlier = arrivals;
    is_on_fibre = fibres[thread(0)].is_running = true;
    resume(thread(0));
    // Most kernels have no barrier, and plain calls are much faster.
    if (arrivals == earlier) {
        is_on_fibre = false;
        for (unsigned turn = 1; turn < blockDim.x; turn++) threadIdx.x = thread(turn), (*body)();
        return;
    }
    for (unsigned turn = 1; turn < blockDim.x; turn++) fibres[thread(turn)].is_running = true;
    for (unsigned long end = exits + blockDim.x; exits < end;) {
        unsigned long progress = arrivals + exits;
        for (unsigned turn = 0; turn < blockDim.x; turn++) {
            if (fibres[thread(turn)].can_go_on()) resume(thread(turn));
        }
        if (arrivals + exits == progress) fail("threads wait at a barrier that others never reach");
    }
}

template <class... Parameters> constexpr size_t parameter_bytes(void (*)(Parameters...)) {
    static_assert(((sizeof(Parameters) % 8 == 0 && alignof(Parameters) == 8) && ...), "parameters are words");
    return (sizeof(Parameters) + ...);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const char* packed, unsigned blocks, unsigned threads) {
    std::tuple<Parameters...> values;
    std::apply([&](auto&... value) { ((memcpy(&value, packed, sizeof value), packed += sizeof value), ...); }, values);
    std::function<void()> call = [&] { std::apply(kernel, values); };
    body = &call, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

struct Entry {
    size_t parameter_bytes, most_threads;
    void (*launch)(const char* packed, unsigned blocks, unsigned threads);
};

} // namespace emulator

#define EXPORT(kernel, most_threads)                                                      \
    extern "C" __attribute__((visibility("default"))) const emulator::Entry entry_##kernel = { \
        emulator::parameter_bytes(kernel), most_threads,                                  \
        [](const char* packed, unsigned blocks, unsigned threads) { emulator::launch(kernel, packed, blocks, threads); }};

static void __syncthreads() { emulator::meet(emulator::block_barrier, blockDim.x); }

// Each lane of a warp offers a value, and then reads from all 32. A lane may be one exchange ahead of the others, so
// two sets of offers take turns.
template <class T, class Read> static void among_lanes(const T& value, Read read) {
    static T sets[2][emulator::MOST_THREADS];
    emulator::Barrier& warp = emulator::warp_barriers[threadIdx.x / 32];
    T* offered = sets[warp.passed % 2];
    offered[threadIdx.x] = value;
    emulator::meet(warp, 32);
    read(offered + threadIdx.x / 32 * 32);
}

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    among_lanes(value, [&](const T* all) { value = all[lane]; });
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

static unsigned long long atomicCAS(unsigned long long* place, unsigned long long expected, unsigned long long value) {
    return __sync_val_compare_and_swap(place, expected, value);
}

static unsigned atomicInc(unsigned* place, unsigned most) { return std::exchange(*place, *place >= most ? 0 : *place + 1); }
static void __threadfence() {}

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

static void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }

// On a GPU the rest are a line of PTX each. Fragments lie as in NVIDIA's PTX manual.
static float power_of_two(float x) { return exp2f(x); }
static float reciprocal(float x) { return 1.0f / x; }
static float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

template <bool IS_F16> void multiply_fragments(float (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
    struct Fragments {
        float left[4][2], right[2][2];
    } own;
    auto widen = [](unsigned short bits) { return IS_F16 ? from_f16(bits) : __uint_as_float(unsigned(bits) << 16); };
    for (int side = 0; side < 2; side++) {
        for (int part = 0; part < 4; part++) own.left[part][side] = widen(left[part] >> 16 * side);
        own.right[0][side] = widen(upper >> 16 * side), own.right[1][side] = widen(lower >> 16 * side);
    }
    among_lanes(own, [&](const Fragments* all) {
        for (int element = 0; element < 4; element++) {
            int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + element % 2;
            for (int k = 0; k < 16; k++) {
                sums[element] += all[4 * row + k % 8 / 2].left[element / 2 + k / 8 * 2][k % 2] * all[4 * column + k % 8 / 2].right[k / 8][k % 2];
            }
        }
    });
}

template <bool TRANSPOSES> void load_fragments(unsigned (&blocks)[4], const unsigned short* row) {
    if (size_t(row) % 16) emulator::fail("a row of a fragment is misaligned");
    among_lanes(row, [&](const unsigned short* const* rows) {
        int own = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
        for (int block = 0; block < 4; block++, rows += 8) {
            auto element = [&](int side) { return unsigned(TRANSPOSES ? rows[pair + side][own] : rows[own][pair + side]); };
            blocks[block] = element(0) | element(1) << 16;
        }
    });
}

// A copy spoils its target at once, and arrives only when it is awaited.
static std::vector<std::function<void()>> copies[emulator::MOST_THREADS];

static void copy_soon(void* target, const void* source, bool exists) {
    if ((size_t(target) | size_t(source)) % 16) emulator::fail("a copy is misaligned");
    memset(target, 0xff, 16);
    copies[threadIdx.x].push_back([=] { exists ? memcpy(target, source, 16) : memset(target, 0, 16); });
}

static void await_copies() {
    for (auto& copy : std::exchange(copies[threadIdx.x], {})) copy();
}
