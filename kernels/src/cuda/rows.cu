// Moves rows between tables and lists of rows: lookups, their gradients, and sparse updates.
//
// Ids may repeat. So that a row's terms are added in order and without atomics, the ids are sorted
// by their target row and then by position, and one thread takes each run.

enum Addressing : Word { IN_ORDER, TABLE, LISTED };

// An operand's rows, and which of them goes with each id.
struct Rows {
    Buffer buffer;
    Word height;
    Addressing addressing;
    Word first;
};

struct Ids {
    const Word* values;
    Word count;
};

const Word NO_ROW = -1, LAST_KEY = 0x7fffffffffffffff;

// The list is ascending.
__device__ inline Word count_below(Ids list, Word id) {
    Word low = 0;
    for (Word high = list.count; low < high;) {
        Word middle = (low + high) / 2;
        if (list.values[middle] < id) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The position of an id in an ascending list.
__device__ inline Word find(Ids list, Word id) {
    Word position = count_below(list, id);
    return position < list.count && list.values[position] == id ? position : NO_ROW;
}

__device__ inline Word row_of(Rows rows, Ids ids, Ids listed, Word position, Alarm alarm) {
    Word id = ids.values[position], row = position;
    if (rows.addressing == TABLE) row = id < rows.first ? NO_ROW : id - rows.first;
    if (rows.addressing == LISTED) row = find(listed, id);
    if (row != NO_ROW && row < rows.height) return row;
    alarm.raise(position, id);
    return NO_ROW;
}

// A missing row reads as zeros.
__device__ inline Quad moved(Quad old, Word adds, Buffer source, Word row, Word column, Word width) {
    Quad quad = {};
    if (row != NO_ROW) quad = load_quad(source, row * width + column, (row + 1) * width);
    if (adds) FOR_LANES(lane) quad.lanes[lane] += old.lanes[lane];
    return quad;
}

// For a target that is in order, so that no two ids meet.
KERNEL fetch_rows(Rows from, Buffer y, Ids ids, Ids listed, Word width, Word adds, Alarm alarm) {
    Word quads = (width + 3) / 4;
    FOR_EACH(job, ids.count * quads) {
        Word position = job / quads, column = job % quads * 4, at = position * width + column;
        Word end = (position + 1) * width, row = row_of(from, ids, listed, position, alarm);
        store_quad(y, at, end, moved(adds ? load_quad(y, at, end) : Quad{}, adds, from.buffer, row, column, width));
    }
}

struct Lookup {
    Rows table;
    Ids ids;
    Alarm alarm;

    // As it would lie in a result like `y`.
    __device__ Octet fetch(Word position, Word column, Word width, Buffer y) const {
        Word row = row_of(table, ids, {}, position, alarm);
        if (row == NO_ROW) return {};
        return Access<ANY>::rounded(y, Access<ANY>::load(table.buffer, row * width + column, (row + 1) * width));
    }
};

KERNEL add_rows(Lookup first, Lookup second, Buffer y, Word width) {
    Word octets = (width + 7) / 8;
    FOR_EACH(job, first.ids.count * octets) {
        Word position = job / octets, column = job % octets * 8;
        Octet sum = plus(first.fetch(position, column, width, y), second.fetch(position, column, width, y));
        Access<ANY>::store(y, position * width + column, (position + 1) * width, sum);
    }
}

const Word TILE = 2048, WAYS = 16;

// Makes each id's key, and gives each block's tile of them a bitonic sort. `tile` is a power of two.
KERNEL sort_rows(Rows to, Ids ids, Ids listed, Word* keys, Word tile, Alarm alarm) {
    __shared__ Word own[TILE];
    Word base = blockIdx.x * tile;
    FOR_THREADS(at, tile) {
        Word row = base + at < ids.count ? row_of(to, ids, listed, base + at, alarm) : NO_ROW;
        own[at] = row == NO_ROW ? LAST_KEY : row * ids.count + base + at;
    }
    __syncthreads();
    for (int size = 2; size <= tile; size *= 2) {
        for (int stride = size / 2; stride > 0; stride /= 2) {
            FOR_THREADS(pair, tile / 2) {
                int low = 2 * pair - (pair & (stride - 1));
                Word a = own[low], b = own[low + stride];
                if ((a > b) == ((low & size) == 0)) own[low] = b, own[low + stride] = a;
            }
            __syncthreads();
        }
    }
    FOR_THREADS(at, tile) if (base + at < ids.count) keys[base + at] = own[at];
}

// Merges sorted runs, WAYS at a time. A key's place is the number of keys before it in them all.
KERNEL merge_runs(Ids keys, Word* merged, Word run) {
    FOR_EACH(at, keys.count) {
        Word first = at / (WAYS * run) * (WAYS * run), place = first + at % run, key = keys.values[at];
        for (Word start = first; start < first + WAYS * run && start < keys.count; start += run) {
            Ids other = {keys.values + start, keys.count - start < run ? keys.count - start : run};
            // Only LAST_KEY repeats, and it keeps its order.
            if (start + run <= at) place += key == LAST_KEY ? other.count : count_below(other, key);
            if (start > at) place += count_below(other, key);
        }
        merged[place] = key;
    }
}

KERNEL scatter_rows(Rows from, Buffer y, Ids ids, Ids listed, const Word* keys, Word width, Word adds, Alarm alarm) {
    Word quads = (width + 3) / 4;
    FOR_EACH(job, ids.count * quads) {
        Word slot = job / quads, column = job % quads * 4, row = keys[slot] / ids.count, lowest = row * ids.count;
        if (keys[slot] == LAST_KEY || (slot > 0 && keys[slot - 1] >= lowest)) continue;
        Word at = row * width + column, end = (row + 1) * width;
        Quad quad = load_quad(y, at, end);
        for (; slot < ids.count && keys[slot] < lowest + ids.count; slot++) {
            quad = moved(quad, adds, from.buffer, row_of(from, ids, listed, keys[slot] - lowest, alarm), column, width);
        }
        store_quad(y, at, end, quad);
    }
}
