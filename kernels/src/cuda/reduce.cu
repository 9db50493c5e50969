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

// What to take from a row, and then multiply it by.
struct alignas(8) Moments {
    float mean, factor;

    __device__ Quad applied(Quad quad) const {
        FOR_LANES(lane) quad.lanes[lane] = (quad.lanes[lane] - mean) * factor;
        return quad;
    }
};

// [rows, width] -> [parts, width], for the gradient of a bias. For that of a norm's weight, each term
// is multiplied by the norm's input, normalized, and `of_bias` may take the plain sums too. A block of 256
// takes 128 columns of one part.
KERNEL sum_columns(Buffer x, Buffer input, const Moments* moments, Buffer y, Buffer of_bias, Word rows, Word width, Word parts, Word adds) {
    __shared__ Quad totals[2][256];
    unsigned tiles = (width + 127) / 128, part = blockIdx.x / tiles;
    Word column = blockIdx.x % tiles * 128 + threadIdx.x % 32 * 4;
    Quad total = {}, plain = {};
    if (column < width) for (Word row = 8 * part + threadIdx.x / 32; row < rows; row += 8 * parts) {
        Word at = row * width + column, end = (row + 1) * width;
        Quad term = load_quad(x, at, end);
        plain = plus(plain, term);
        total = plus(total, moments ? times(term, moments[row].applied(load_quad(input, at, end))) : term);
    }
    totals[0][threadIdx.x] = total, totals[1][threadIdx.x] = plain;
    __syncthreads();
    if (threadIdx.x >= 32 || column >= width) return;
    UNROLLED(warp, 7) {
        total = plus(total, totals[0][threadIdx.x + 32 * (warp + 1)]);
        plain = plus(plain, totals[1][threadIdx.x + 32 * (warp + 1)]);
    }
    Word at = part * width + column, end = (part + 1) * width;
    store_quad(y, at, end, adds ? plus(total, load_quad(y, at, end)) : total);
    if (of_bias.data) store_quad(of_bias, at, end, adds ? plus(plain, load_quad(of_bias, at, end)) : plain);
}

// In double, where the square of no float overflows or vanishes. A lone block finishes the job.
KERNEL norm_parts(Buffer x, Word len, double* parts, Buffer y) {
    double total = 0.0;
    FOR_QUADS(at, len) {
        Quad quad = load_quad(x, at, len);
        FOR_LANES(lane) total += double(quad.lanes[lane]) * double(quad.lanes[lane]);
    }
    total = block_sum(total);
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1) store(y, 0, float(sqrt(total)));
    else parts[blockIdx.x] = total;
}

KERNEL norm_of_parts(const double* parts, Word count, Buffer y) {
    double total = 0.0;
    FOR_THREADS(at, count) total += parts[at];
    total = block_sum(total);
    if (threadIdx.x == 0) store(y, 0, float(sqrt(total)));
}
