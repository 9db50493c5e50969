// GELU and SiLU, each x * s(x), and with a second factor their gated forms.

enum Gate : Word { GELU, GELU_TANH, SILU, GATES };

__device__ inline float gated(Word gate, bool is_slope, float x) {
    float share, rise;
    if (gate == GELU) {
        share = 0.5f * erfcf(-0.70710678f * x), rise = 0.39894228f * power_of_e(-0.5f * x * x);
    } else {
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        const float steepness = gate == SILU ? 1.0f : 1.5957692f, curve = gate == SILU ? 0.0f : 0.044715f * steepness;
        share = reciprocal(1.0f + power_of_two(x * (gate == SILU ? -LOG2_E : fmaf(x * x, -LOG2_E * curve, -LOG2_E * steepness))));
        rise = share * (1.0f - share) * (gate == SILU ? 1.0f : fmaf(x * x, 3.0f * curve, steepness));
    }
    return is_slope ? fmaf(x, rise, share) : x * share;
}

// The gate, or its slope, times whichever factors there are. Its bound lets an H100 hold all of GPT-2's blocks at once.
KERNEL BOUNDS(128, 6) gate(Buffer x, Buffer first, Buffer second, Buffer y, Buffer of_factor, Form form, Gate kind, Word is_slope, Columns<1> sums) {
    Octet totals[1] = {};
    if (sums.column() < sums.width) in_form(form, [&](auto io) {
        // Counting down in 32 bits spares the registers that would spill.
        for (unsigned left = sums.end_row() - sums.first_row(); left > 0; left--) {
            Word end = (sums.end_row() - left + 1) * sums.width, at = end - sums.width + sums.column();
            Octet input = io.load(x, at, end), factor = first.data ? io.load(first, at, end) : Octet{}, result;
            auto find = [&](bool is_slope) {
                as_constant<GATES>(kind, [&](auto kind) { UNROLLED(lane, 8) result.lanes[lane] = gated(kind.value, is_slope, input.lanes[lane]); });
                if (first.data) result = times(result, factor);
            };
            if (!is_slope || of_factor.data) find(false);
            if (of_factor.data) io.store(of_factor, at, end, result);
            if (is_slope) find(true);
            if (second.data) result = times(result, io.load(second, at, end));
            io.store(y, at, end, result);
            if (sums.targets[0].data) totals[0] = plus(totals[0], io.rounded(y, result));
        }
    });
    sums.finish(totals);
}
