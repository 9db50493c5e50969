// Sums over axes, and norms. A long sum is cut into parts, which a second launch adds up.

// `lanes` threads share each sum, and a block of 256 takes 256 / lanes sums. Neighbouring threads
// must read neighbouring elements: the next sum's if `is_columns`, or else the next term.
KERNEL sum(Buffer x, Buffer y, Word sums, Word terms, Word parts, Word lanes, Word is_columns, Float factor,
           Word adds, Walk kept, Walk summed) {
    __shared__ float totals[256];
    Word across = 256 / lanes, tiles = (sums + across - 1) / across;
    Word lane = is_columns ? threadIdx.x / across : threadIdx.x % lanes;
    FOR_BLOCKS(job, tiles * parts) {
        Word part = job / tiles;
        Word own = job % tiles * across + (is_columns ? threadIdx.x % across : threadIdx.x / lanes);
        float total = 0.0f;
        if (own < sums) {
            Word start = locate(kept, own).first;
            for (Word term = part * lanes + lane; term < terms; term += parts * lanes) {
                total += load(x, start + locate(summed, term).first);
            }
        }
        for (Word distance = lanes / 2; distance > 0; distance /= 2) {
            totals[threadIdx.x] = total;
            __syncthreads();
            if (lane < distance) total += totals[threadIdx.x + distance * (is_columns ? across : 1)];
            __syncthreads();
        }
        if (own < sums && lane == 0) {
            store(y, part * sums + own, (adds ? load(y, own) : 0.0f) + factor * total);
        }
    }
}

// In double, where the square of no float overflows or vanishes. The last block to finish adds up the parts.
KERNEL euclidean_norm(Buffer x, Word len, double* parts, unsigned* ticket, Buffer y) {
    double total = 0.0;
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len);
        FOR_LANES(lane) total += double(quad.lanes[lane]) * double(quad.lanes[lane]);
    }
    total = block_sum(total);
    if (threadIdx.x == 0) parts[blockIdx.x] = total;
    if (!is_last_of(gridDim.x, ticket)) return;
    total = 0.0;
    FOR_THREADS(at, gridDim.x) total += parts[at];
    total = block_sum(total);
    if (threadIdx.x == 0) store(y, 0, float(sqrt(total)));
}
