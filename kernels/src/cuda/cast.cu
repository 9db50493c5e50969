// Conversion between element types.

// Zeros follow the `given` elements.
KERNEL cast_floats(Buffer x, Buffer y, Word given, Word len) {
    FOR_QUADS(at, len) store_quad(y, at, len, load_quad(x, at, given));
}

struct Levels {
    Float of_code[16];
};

// As in nf4.rs. Threads read different levels, which constant memory would serve one at a time.
KERNEL decode_nf4(const unsigned char* codes, const float* scales, Buffer y, Word len, const __grid_constant__ Levels given) {
    __shared__ float levels[16];
    if (threadIdx.x < 16) levels[threadIdx.x] = given.of_code[threadIdx.x];
    __syncthreads();
    FOR_QUADS(at, len) {
        Quad quad;
        FOR_LANES(lane) quad.lanes[lane] = levels[codes[(at + lane) / 2] >> (lane % 2 ? 0 : 4) & 15] * scales[at / 64];
        store_quad(y, at, len, quad);
    }
}

KERNEL cast_from_integers(const Word* x, Buffer y, Word len) {
    FOR_EACH(at, len) store(y, at, float(x[at]));
}

// As in Rust: out of range saturates, and NaN is 0.
KERNEL cast_to_integers(Buffer x, Word* y, Word len) {
    const Word most = 0x7fffffffffffffff;
    FOR_EACH(at, len) {
        float value = load(x, at);
        y[at] = value != value ? 0 : value >= 0x1p63f ? most : value <= -0x1p63f ? -most - 1 : Word(value);
    }
}
