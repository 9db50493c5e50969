// The instructions of compute capability 8.0 that fused attention is made of. A whole warp must
// reach each of the first two together. The emulator has its own.

#ifdef __CUDA_ARCH__
#define MULTIPLY(type)                                                                                          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower))

// sums [16, 8] += left [16, 16] * right [16, 8], where the right one is in two halves.
template <bool IS_F16> __device__ inline void multiply_fragments(float (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
    if (IS_F16) MULTIPLY("f16");
    else MULTIPLY("bf16");
}

#define LOAD(form)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])    \
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory")

// Four blocks of 8 x 8 from shared memory. Each lane names one row.
template <bool TRANSPOSES> __device__ inline void load_fragments(unsigned (&blocks)[4], const unsigned short* row) {
    if (TRANSPOSES) LOAD(".trans");
    else LOAD("");
}

#undef MULTIPLY
#undef LOAD

// Starts copying 16 bytes to shared memory, or else zeros.
__device__ inline void copy_soon(void* target, const void* source, bool exists) {
    unsigned address = __cvta_generic_to_shared(target);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(source), "r"(exists ? 16 : 0) : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#endif
