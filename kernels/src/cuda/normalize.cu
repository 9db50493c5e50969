// LayerNorm and RMSNorm. A block takes a row, and reads it again from the cache.

struct Normalize {
    Word width, centers;
    Float epsilon, offset;

    __device__ Quad factors(Buffer weight, Word at) const {
        Quad quad = load_quad(weight, at, width);
        FOR_LANES(lane) quad.lanes[lane] += offset;
        return quad;
    }
};

__device__ inline Moments moments(Buffer x, Word start, Normalize sizes) {
    Word end = start + sizes.width;
    float total = 0.0f, squares = 0.0f;
    if (sizes.centers) FOR_ROW(at, start, end) {
        Quad quad = load_quad(x, at, end);
        FOR_LANES(lane) total += quad.lanes[lane];
    }
    float mean = block_sum(total) / float(sizes.width);
    FOR_ROW(at, start, end) {
        Quad quad = load_quad(x, at, end);
        FOR_LANES(lane) if (at + lane < end) squares += (quad.lanes[lane] - mean) * (quad.lanes[lane] - mean);
    }
    return {mean, 1.0f / sqrtf(block_sum(squares) / float(sizes.width) + sizes.epsilon)};
}

KERNEL row_moments(Buffer x, Moments* y, Word rows, Normalize sizes) {
    FOR_BLOCKS(row, rows) {
        Moments own = moments(x, row * sizes.width, sizes);
        if (threadIdx.x == 0) y[row] = own;
    }
}

// With two terms, x is made their sum first. A thread reads only what it has written itself.
KERNEL normalize(Buffer left, Buffer right, Buffer x, Buffer weight, Buffer bias, Buffer y, Word rows, Normalize sizes) {
    FOR_BLOCKS(row, rows) {
        Word start = row * sizes.width, end = start + sizes.width;
        if (left.data) FOR_ROW(at, start, end) store_quad(x, at, end, plus(load_quad(left, at, end), load_quad(right, at, end)));
        Moments own = moments(x, start, sizes);
        FOR_ROW(at, start, end) {
            Quad quad = own.applied(load_quad(x, at, end));
            if (weight.data) quad = times(quad, sizes.factors(weight, at - start));
            if (bias.data) quad = plus(quad, load_quad(bias, at - start, sizes.width));
            store_quad(y, at, end, quad);
        }
    }
}

KERNEL normalize_gradient(Buffer x, Buffer weight, Buffer gradient, Buffer addend, Buffer y, Word rows, Normalize sizes) {
    FOR_BLOCKS(row, rows) {
        Word start = row * sizes.width, end = start + sizes.width;
        Moments own = moments(x, start, sizes);
        auto pulls = [&](Word at) {
            Quad pull = load_quad(gradient, at, end);
            return weight.data ? times(pull, sizes.factors(weight, at - start)) : pull;
        };
        float shift = 0.0f, stretch = 0.0f;
        FOR_ROW(at, start, end) {
            Quad pull = pulls(at), unit = own.applied(load_quad(x, at, end));
            FOR_LANES(lane) shift += pull.lanes[lane], stretch += pull.lanes[lane] * unit.lanes[lane];
        }
        shift = sizes.centers ? block_sum(shift) / float(sizes.width) : 0.0f, stretch = block_sum(stretch) / float(sizes.width);
        FOR_ROW(at, start, end) {
            Quad pull = pulls(at), unit = own.applied(load_quad(x, at, end));
            FOR_LANES(lane) pull.lanes[lane] = own.factor * (pull.lanes[lane] - shift - unit.lanes[lane] * stretch);
            if (addend.data && y.type != F32) FOR_LANES(lane) pull.lanes[lane] = widen(y.type, narrow(y.type, pull.lanes[lane]));
            store_quad(y, at, end, addend.data ? plus(pull, load_quad(addend, at, end)) : pull);
        }
    }
}
