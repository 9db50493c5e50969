// LayerNorm and RMSNorm. A block takes a row, and reads it again from the cache.

#define FOR_WIDTH(column, width) for (Word column = 8 * threadIdx.x; column < (width); column += 8 * blockDim.x)

// What to take from a row, and then multiply it by.
struct Moments {
    float mean, factor;

    __device__ Octet applied(Octet octet) const {
        UNROLLED(lane, 8) octet.lanes[lane] = (octet.lanes[lane] - mean) * factor;
        return octet;
    }
};

struct Normalize {
    Word width, centers;
    Float epsilon, offset;

    template <class Io> __device__ Octet weighed(Io io, Octet octet, Buffer weight, Word column) const {
        if (!weight.data) return octet;
        Octet factors = io.load(weight, column, width);
        UNROLLED(lane, 8) octet.lanes[lane] *= factors.lanes[lane] + offset;
        return octet;
    }

    template <class Io> __device__ Moments moments(Io io, Buffer x, Word start) const {
        float total = 0.0f, squares = 0.0f;
        if (centers) FOR_WIDTH(column, width) {
            Octet octet = io.load(x, start + column, start + width);
            UNROLLED(lane, 8) total += octet.lanes[lane];
        }
        float mean = centers ? block_sum(total) / float(width) : 0.0f;
        FOR_WIDTH(column, width) {
            Octet octet = io.load(x, start + column, start + width);
            UNROLLED(lane, 8) if (io.has(column + lane, width)) squares += (octet.lanes[lane] - mean) * (octet.lanes[lane] - mean);
        }
        return {mean, 1.0f / sqrtf(block_sum(squares) / float(width) + epsilon)};
    }
};

// With two terms, x is made their sum first. A thread reads only what it has written itself.
KERNEL BOUNDS(512, 2) normalize(Buffer left, Buffer right, Buffer x, Buffer weight, Buffer bias, Buffer y, Form form, Word rows, Normalize sizes) {
    in_form(form, [&](auto io) {
        FOR_BLOCKS(row, rows) {
            Word start = row * sizes.width, end = start + sizes.width;
            if (left.data) FOR_WIDTH(column, sizes.width) {
                io.store(x, start + column, end, plus(io.load(left, start + column, end), io.load(right, start + column, end)));
            }
            Moments own = sizes.moments(io, x, start);
            FOR_WIDTH(column, sizes.width) {
                Octet octet = sizes.weighed(io, own.applied(io.load(x, start + column, end)), weight, column);
                io.store(y, start + column, end, bias.data ? plus(octet, io.load(bias, column, sizes.width)) : octet);
            }
        }
    });
}

// Any of: the input's gradient, plus an addend; the weight's; the bias's; and the sums of the first, which are the
// gradient of a bias before the norm. Where a row has several tiles, each block reads all of it for its means.
KERNEL BOUNDS(512, 1) normalize_gradient(Buffer x, Buffer gradient, Buffer weight, Buffer addend, Buffer y, Form form, Normalize sizes, Columns<3> sums) {
    Octet totals[3] = {};
    in_form(form, [&](auto io) {
        for (Word row = sums.first_row(), mine = sums.column(); row < sums.end_row(); row++) {
            Word start = row * sizes.width, end = start + sizes.width, at = start + mine;
            // They are on their way while the moments are found.
            Octet upstream = at < end ? io.load(gradient, at, end) : Octet{}, term = at < end && addend.data ? io.load(addend, at, end) : Octet{};
            Moments own = sizes.moments(io, x, start);
            float shift = 0.0f, stretch = 0.0f;
            if (y.data) {
                FOR_WIDTH(column, sizes.width) {
                    Octet pull = sizes.weighed(io, io.load(gradient, start + column, end), weight, column);
                    Octet unit = own.applied(io.load(x, start + column, end));
                    UNROLLED(lane, 8) shift += pull.lanes[lane], stretch += pull.lanes[lane] * unit.lanes[lane];
                }
                shift = sizes.centers ? block_sum(shift) / float(sizes.width) : 0.0f, stretch = block_sum(stretch) / float(sizes.width);
            }
            if (at >= end) continue;
            Octet unit = own.applied(io.load(x, at, end));
            totals[0] = plus(totals[0], times(upstream, unit)), totals[1] = plus(totals[1], upstream);
            if (!y.data) continue;
            Octet pull = sizes.weighed(io, upstream, weight, mine);
            UNROLLED(lane, 8) pull.lanes[lane] = own.factor * (pull.lanes[lane] - shift - unit.lanes[lane] * stretch);
            if (addend.data) pull = plus(io.rounded(y, pull), term);
            io.store(y, at, end, pull);
            totals[2] = plus(totals[2], io.rounded(y, pull));
        }
    });
    sums.finish(totals);
}
