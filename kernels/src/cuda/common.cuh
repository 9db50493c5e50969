// What every kernel shares. It includes nothing, so NVRTC needs no toolkit headers.
//
// Every parameter of a kernel is a whole number of aligned 8-byte words, so the launcher packs
// them end to end with no padding to get wrong. Enums are in the order of their Rust twins.

typedef long long Word;

struct alignas(8) Float {
    float value;
    __device__ operator float() const { return value; }
};

enum Type : Word { F32, F16, BF16, I64 };

struct Buffer {
    char* data;
    Type type;
};

#define KERNEL extern "C" __global__ void

// The most threads in a block, and how many blocks a multiprocessor must have registers for.
#define BOUNDS __launch_bounds__

// The grid's threads share out 0..count.
#define FOR_EACH(at, count) \
    for (Word at = Word(blockIdx.x) * blockDim.x + threadIdx.x; at < (count); at += Word(gridDim.x) * blockDim.x)

// The same, four elements at a time.
#define FOR_QUADS(at, count) \
    for (Word at = 4 * (Word(blockIdx.x) * blockDim.x + threadIdx.x); at < (count); at += 4 * Word(gridDim.x) * blockDim.x)

#define FOR_LANES(lane) _Pragma("unroll") for (int lane = 0; lane < 4; lane++)

// The grid's blocks share out 0..count.
#define FOR_BLOCKS(at, count) for (Word at = blockIdx.x; at < (count); at += gridDim.x)

// One block's threads share out 0..count.
#define FOR_THREADS(at, count) for (Word at = threadIdx.x; at < (count); at += blockDim.x)
// The same for start..end, four elements at a time.
#define FOR_ROW(at, start, end) for (Word at = (start) + 4 * threadIdx.x; at < (end); at += 4 * blockDim.x)
#define UNROLLED(at, count) _Pragma("unroll") for (int at = 0; at < (count); at++)
#define NEGATIVE_INFINITY __uint_as_float(0xff800000)

#ifdef __CUDA_ARCH__
__device__ inline float from_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ inline unsigned short to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// One instruction, within two rounding steps.
__device__ inline float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Likewise.
__device__ inline float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif

const float LOG2_E = 1.44269504f;

__device__ inline float power_of_e(float x) { return power_of_two(x * LOG2_E); }

__device__ inline float widen(Type type, unsigned short bits) {
    return type == F16 ? from_f16(bits) : __uint_as_float(unsigned(bits) << 16);
}

__device__ inline unsigned short narrow(Type type, float x) {
    if (type == F16) return to_f16(x);
    unsigned bits = __float_as_uint(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Two neighbours in one word.
__device__ inline unsigned narrow_pair(Type type, float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    if (type == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return narrow(type, low) | unsigned(narrow(type, high)) << 16;
#endif
}

__device__ inline float load(Buffer x, Word at) {
    return x.type == F32 ? ((const float*)x.data)[at] : widen(x.type, ((const unsigned short*)x.data)[at]);
}

__device__ inline void store(Buffer y, Word at, float value) {
    if (y.type == F32) ((float*)y.data)[at] = value;
    else ((unsigned short*)y.data)[at] = narrow(y.type, value);
}

// The alignment makes each of these one vector load or store.
struct alignas(16) Quad {
    float lanes[4];
};

struct alignas(8) NarrowQuad {
    unsigned pairs[2];
};

__device__ inline Quad times(Quad a, Quad b) {
    FOR_LANES(lane) a.lanes[lane] *= b.lanes[lane];
    return a;
}

template <class Vector> __device__ inline Vector* vector_at(Buffer x, Word at, Word end) {
    char* start = x.data + at * (sizeof(Vector) / 4);
    return at + 4 <= end && Word(start) % sizeof(Vector) == 0 ? (Vector*)start : nullptr;
}

// Lanes from `end` on are zero.
__device__ inline Quad load_quad(Buffer x, Word at, Word end) {
    Quad quad;
    if (x.type == F32) {
        if (const Quad* vector = vector_at<Quad>(x, at, end)) return *vector;
    } else if (const NarrowQuad* vector = vector_at<NarrowQuad>(x, at, end)) {
        NarrowQuad bits = *vector;
        if (x.type == F16) FOR_LANES(lane) quad.lanes[lane] = widen(F16, bits.pairs[lane / 2] >> lane % 2 * 16);
        else FOR_LANES(lane) quad.lanes[lane] = widen(BF16, bits.pairs[lane / 2] >> lane % 2 * 16);
        return quad;
    }
    FOR_LANES(lane) quad.lanes[lane] = at + lane < end ? load(x, at + lane) : 0.0f;
    return quad;
}

__device__ inline void store_quad(Buffer y, Word at, Word end, Quad quad) {
    if (y.type == F32) {
        if (Quad* vector = vector_at<Quad>(y, at, end)) {
            *vector = quad;
            return;
        }
    } else if (NarrowQuad* vector = vector_at<NarrowQuad>(y, at, end)) {
        NarrowQuad bits;
        UNROLLED(pair, 2) bits.pairs[pair] = narrow_pair(y.type, quad.lanes[2 * pair], quad.lanes[2 * pair + 1]);
        *vector = bits;
        return;
    }
    FOR_LANES(lane) if (at + lane < end) store(y, at + lane, quad.lanes[lane]);
}

// Combines a value from each of the block's threads in a fixed order, and gives all the result.
template <class T, class Combine> __device__ inline T across_block(T value, Combine combine) {
    __shared__ T warps[32];
    for (int distance = 16; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    if (blockDim.x == 32) return value;
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, warps[warp]);
    return value;
}

template <class T> __device__ inline T block_sum(T value) {
    return across_block(value, [](T a, T b) { return a + b; });
}

// Whether this block is the last of `count` to come here. If so it sees what the others wrote before they came.
__device__ inline bool is_last_of(unsigned count, unsigned* ticket) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        // The last one takes it back to zero.
        is_last = atomicInc(ticket, count - 1) == count - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

// A shape's axes, innermost first, each with its stride in two operands.
struct Walk {
    Word rank;
    struct {
        Word len, strides[2];
    } axes[8];
};

struct Offsets {
    Word first, second;
};

__device__ inline Offsets locate(const Walk& walk, Word at) {
    Offsets offsets = {0, 0};
    _Pragma("unroll") for (int axis = 0; axis < 8; axis++) {
        if (axis == walk.rank) break;
        Word outer = axis + 1 == walk.rank ? 0 : at / walk.axes[axis].len;
        Word position = at - outer * walk.axes[axis].len;
        offsets.first += position * walk.axes[axis].strides[0];
        offsets.second += position * walk.axes[axis].strides[1];
        at = outer;
    }
    return offsets;
}

// Some of a microbatch's samples, from number `first` on. Kernels count them from 0, and step through each
// as if it were the longest.
struct Samples {
    Word first, count, longest, is_even, starts[65];

    __device__ Word start(Word sample) const { return is_even ? (first + sample) * longest : starts[sample]; }
    __device__ Word len(Word sample) const { return start(sample + 1) - start(sample); }
};

// A window sliding along one axis of an image.
struct Slide {
    Word size, window, stride, padding, places;

    // The places whose window covers a pixel are from this one up to `place_after`.
    __device__ Word first_place(Word pixel) const {
        return pixel + padding < window ? 0 : (pixel + padding - window) / stride + 1;
    }

    __device__ Word place_after(Word pixel) const {
        Word after = (pixel + padding) / stride + 1;
        return after < places ? after : places;
    }
};

// Where a launch notes an index that is out of range. The host reads it when it next waits.
struct Alarm {
    unsigned long long* record;
    Word launch;

    __device__ void raise(Word position, Word index) const {
        if (atomicCAS(record, 0ull, (unsigned long long)launch) != 0) return;
        record[1] = position;
        record[2] = index;
    }
};
