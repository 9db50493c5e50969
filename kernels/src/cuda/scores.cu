// Kernels over rows of class scores: softmax, cross-entropy and accuracy. A block takes a row.

__device__ inline float highest(Buffer scores, Word start, Word classes) {
    float top = NEGATIVE_INFINITY;
    FOR_THREADS(at, classes) top = fmaxf(top, load(scores, start + at));
    return across_block(top, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float sum_of_powers(Buffer logits, Word start, Word classes, float top) {
    float total = 0.0f;
    FOR_THREADS(at, classes) total += expf(load(logits, start + at) - top);
    return block_sum(total);
}

// A stray label is reported, and class 0 stands in for it.
__device__ inline Word label_of(const Word* labels, Word row, Word classes, Alarm alarm) {
    if (labels[row] >= 0 && labels[row] < classes) return labels[row];
    if (threadIdx.x == 0) alarm.raise(row, labels[row]);
    return 0;
}

KERNEL softmax(Buffer logits, Buffer y, Word rows, Word classes) {
    FOR_BLOCKS(row, rows) {
        Word start = row * classes;
        float top = highest(logits, start, classes), total = sum_of_powers(logits, start, classes, top);
        FOR_THREADS(at, classes) store(y, start + at, expf(load(logits, start + at) - top) / total);
    }
}

KERNEL softmax_gradient(Buffer probabilities, Buffer gradient, Buffer y, Word rows, Word classes) {
    FOR_BLOCKS(row, rows) {
        Word start = row * classes;
        float mean = 0.0f;
        FOR_THREADS(at, classes) mean += load(probabilities, start + at) * load(gradient, start + at);
        mean = block_sum(mean);
        FOR_THREADS(at, classes) {
            store(y, start + at, load(probabilities, start + at) * (load(gradient, start + at) - mean));
        }
    }
}

KERNEL cross_entropy(Buffer scores, const Word* labels, Buffer y, Word rows, Word classes, Word are_logits,
                     Alarm alarm) {
    FOR_BLOCKS(row, rows) {
        Word start = row * classes;
        float chosen = load(scores, start + label_of(labels, row, classes, alarm)), loss;
        if (are_logits) {
            float top = highest(scores, start, classes);
            loss = logf(sum_of_powers(scores, start, classes, top)) + (top - chosen);
        } else {
            loss = -logf(chosen);
        }
        if (threadIdx.x == 0) store(y, row, loss);
    }
}

KERNEL cross_entropy_gradient(Buffer scores, const Word* labels, Buffer gradient, Buffer y, Word rows, Word classes,
                              Word are_logits, Alarm alarm) {
    FOR_BLOCKS(row, rows) {
        Word start = row * classes, label = label_of(labels, row, classes, alarm);
        float upstream = load(gradient, row);
        if (!are_logits) {
            FOR_THREADS(at, classes) store(y, start + at, at == label ? -upstream / load(scores, start + at) : 0.0f);
            continue;
        }
        float top = highest(scores, start, classes), factor = upstream / sum_of_powers(scores, start, classes, top);
        FOR_THREADS(at, classes) {
            store(y, start + at, expf(load(scores, start + at) - top) * factor - (at == label ? upstream : 0.0f));
        }
    }
}

KERNEL accuracy(Buffer scores, const Word* labels, Buffer y, Word rows, Word classes, Alarm alarm) {
    FOR_BLOCKS(row, rows) {
        Word start = row * classes, label = label_of(labels, row, classes, alarm), first = classes;
        float top = highest(scores, start, classes);
        FOR_THREADS(at, classes) if (at < first && load(scores, start + at) == top) first = at;
        first = across_block(first, [](Word a, Word b) { return a < b ? a : b; });
        if (threadIdx.x == 0) store(y, row, first == label ? 1.0f : 0.0f);
    }
}
