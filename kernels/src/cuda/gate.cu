// GELU and SiLU, each x * s(x), and with a second factor their gated forms.

enum Gate : Word { GELU, GELU_TANH, SILU };

__device__ inline float gated(Gate gate, Word is_slope, float x) {
    float share, rise;
    if (gate == GELU) {
        share = 0.5f * erfcf(-0.70710678f * x), rise = 0.39894228f * expf(-0.5f * x * x);
    } else {
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        share = activated(SIGMOID, gate == SILU ? x : 1.5957692f * x * (1.0f + 0.044715f * x * x));
        rise = share * (1.0f - share) * (gate == SILU ? 1.0f : 1.5957692f * (1.0f + 0.134145f * x * x));
    }
    return is_slope ? share + x * rise : x * share;
}

// The gate, or its slope, times whichever factors there are.
KERNEL gate(Buffer x, Buffer first, Buffer second, Buffer y, Buffer of_factor, Word len, Gate kind, Word is_slope) {
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len), ones = {{1.0f, 1.0f, 1.0f, 1.0f}};
        Quad a = first.data ? load_quad(first, at, len) : ones, b = second.data ? load_quad(second, at, len) : ones;
        if (of_factor.data) {
            Quad other;
            FOR_LANES(lane) other.lanes[lane] = gated(kind, false, quad.lanes[lane]) * a.lanes[lane];
            store_quad(of_factor, at, len, other);
        }
        FOR_LANES(lane) quad.lanes[lane] = gated(kind, is_slope, quad.lanes[lane]) * a.lanes[lane] * b.lanes[lane];
        store_quad(y, at, len, quad);
    }
}
