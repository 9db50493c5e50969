// Gradients in 16 bits for the wire. A power of two brings them into range, and rounds nothing.

__device__ inline unsigned larger_bits(unsigned a, unsigned b) { return a > b ? a : b; }

__device__ inline unsigned block_largest(unsigned top) {
    return across_block(top, [](unsigned a, unsigned b) { return larger_bits(a, b); });
}

// As integers, magnitudes keep their order and NaN is the largest.
KERNEL largest_parts(Buffer x, Word len, unsigned* parts) {
    unsigned top = 0;
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len);
        FOR_LANES(lane) top = larger_bits(top, __float_as_uint(quad.lanes[lane]) & 0x7fffffff);
    }
    top = block_largest(top);
    if (threadIdx.x == 0) parts[blockIdx.x] = top;
}

KERNEL compress(Buffer x, Word len, const unsigned* parts, Word count, Buffer y, float* scale) {
    unsigned top = 0;
    FOR_THREADS(at, count) top = larger_bits(top, parts[at] & 0x7fffffff);
    unsigned exponent = block_largest(top) >> 23;
    // Infinity and NaN must arrive as they are, to be seen by every replica.
    float factor = exponent == 0xff ? 1.0f : __uint_as_float((127 + 14 + 127 - larger_bits(exponent, 15)) << 23);
    if (blockIdx.x == 0 && threadIdx.x == 0) *scale = factor;
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len);
        FOR_LANES(lane) quad.lanes[lane] *= factor;
        store_quad(y, at, len, quad);
    }
}

KERNEL decompress(Buffer x, const float* scale, Buffer y, Word len, Word adds) {
    float factor = 1.0f / *scale;
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len);
        FOR_LANES(lane) quad.lanes[lane] *= factor;
        if (adds) {
            Quad old = load_quad(y, at, len);
            FOR_LANES(lane) quad.lanes[lane] += old.lanes[lane];
        }
        store_quad(y, at, len, quad);
    }
}
