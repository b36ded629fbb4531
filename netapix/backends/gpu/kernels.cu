// The GPU's kernels. Each thread makes one result and none waits for another, so results are reproducible, sums
// go in stages, and the same source runs as a plain loop on the host, where the tests check it.
// The first argument is the number of results. A null pointer is an argument that is left out.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define HELPER __device__ __forceinline__
#define EACH(i) for (Index i = blockIdx.x * (Index)blockDim.x + threadIdx.x; i < count; i += (Index)gridDim.x * blockDim.x)
#else
#include <math.h>
#define KERNEL extern "C" void
#define HELPER static inline
#define EACH(i) for (Index i = count - 1; i >= 0; i--)  // backwards, so that nothing can rely on the order
#endif

typedef long long Index;

// The names in capitals come from backends/functions.py and types.py, and the loader puts them in front.

HELPER float sign(float x) { return x > 0 ? 1.f : x < 0 ? -1.f : x; }
HELPER float logistic(float x) { return (x < 0 ? expf(x) : 1.f) / (1.f + expf(-fabsf(x))); }
HELPER float softplus(float x) { return (x < 0 ? 0.f : x) + log1pf(expf(-fabsf(x))); }
HELPER float clipped(float x, float most) { return x < 0 ? 0.f : x > most ? most : x; }
HELPER float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

HELPER float activate(float x, Index kind) {
    switch (kind) {
        case RELU: return x < 0 ? 0.f : x;
        case LEAKY: return x < 0 ? LEAK * x : x;
        case LOGISTIC: return logistic(x);
        case TH: return tanhf(x);
        case SOFTPLUS: return softplus(x);
        case GELU: return x * normal_cdf(x);
        case SILU: return x * logistic(x);
        case RELU6: return clipped(x, 6.f);
        case HARDSIGMOID: return clipped(x / 6.f + 0.5f, 1.f);
        case HARDSWISH: return x * clipped(x / 6.f + 0.5f, 1.f);
        case ABS: return fabsf(x);
        case EXP: return expf(x);
        case LOG: return logf(x);
        case SQRT: return sqrtf(x);
        case SIN: return sinf(x);
        case COS: return cosf(x);
        default: return x;
    }
}

// In terms of what the forward pass saves: mostly its output.
HELPER float derivative(float y, Index kind) {
    switch (kind) {
        case RELU: return y > 0 ? 1.f : 0.f;
        case LEAKY: return y > 0 ? 1.f : LEAK;
        case LOGISTIC: return y * (1.f - y);
        case TH: return 1.f - y * y;
        case SOFTPLUS: return -expm1f(-y);
        case GELU: return normal_cdf(y) + y * 0.39894228f * expf(-0.5f * y * y);
        case SILU: return logistic(y) * (1.f + y * logistic(-y));
        case RELU6: return y > 0 && y < 6 ? 1.f : 0.f;
        case HARDSIGMOID: return y > 0 && y < 1 ? 1.f / 6.f : 0.f;
        case HARDSWISH: return fabsf(y) < 3 ? y / 3.f + 0.5f : y > 0 ? 1.f : 0.f;
        case ABS: return sign(y);
        case EXP: return y;
        case LOG: return 1.f / y;
        case SQRT: return 0.5f / y;
        case SIN: return cosf(y);
        case COS: return -sinf(y);
        default: return 1.f;
    }
}

HELPER float combine(float a, float b, Index kind) {
    switch (kind) {
        case ADD: return a + b;
        case SUBTRACT: return a - b;
        case MULTIPLY: return a * b;
        case DIVIDE: return a / b;
        case POWER: return powf(a, b);
        case MAXIMUM: return a > b || a != a ? a : b;
        case MINIMUM: return a < b || a != a ? a : b;
        case LESS: return a < b;
        case LESS_EQUAL: return a <= b;
        case EQUAL: return a == b;
        default: return b != 0 ? a : 0.f;
    }
}

// Where result `i` lies in each operand. `loops` has a length and three strides for each axis, outermost first.
struct Offsets { Index a, b, out; };

HELPER Offsets offsets_at(Index i, const Index* loops, Index depth) {
    Offsets at = {0, 0, 0};
    for (const Index* loop = loops + 4 * depth - 4; loop >= loops; loop -= 4) {
        Index step = i % loop[0];
        at.a += step * loop[1], at.b += step * loop[2], at.out += step * loop[3], i /= loop[0];
    }
    return at;
}

struct Pixel { Index sample, row, column, channel; };

HELPER Pixel pixel_at(Index i, Index rows, Index columns, Index channels) {
    Pixel p = {i / channels / columns / rows, i / channels / columns % rows, i / channels % columns, i % channels};
    return p;
}

// Feeding a step

KERNEL fill(Index count, float value, float* out) {
    EACH(i) out[i] = value;
}

KERNEL take_row(Index count, const int* table, const int* cursor, int* out) {
    EACH(i) out[i] = table[cursor[0] * count + i];
}

KERNEL append(Index count, const float* value, int* cursor, float* out) {
    EACH(i) out[cursor[0]++] = value[0];
}

// The samples are in whichever of the first three is not null.
KERNEL gather(Index count, const float* floats, const unsigned char* pixels, const int* ints, const int* rows, Index size,
              float* out) {
    EACH(i) {
        Index at = rows[i / size] * size + i % size;
        out[i] = floats ? floats[at] : pixels ? pixels[at] / 255.f : (float)ints[at];
    }
}

HELPER float warped(const float* image, const float* m, Pixel p, Index channel, Index nearest, Index height, Index width,
                    Index channels) {
    float y = m[0] * p.row + m[1] * p.column + m[2], x = m[3] * p.row + m[4] * p.column + m[5];
    if (!(y >= -0.5f && y <= height - 0.5f && x >= -0.5f && x <= width - 0.5f)) return 0.f;
    y = clipped(y, height - 1), x = clipped(x, width - 1);
    if (nearest) y = rintf(y), x = rintf(x);
    Index top = (Index)y, left = (Index)x, beside = left < width - 1 ? channels : 0;
    const float* above = image + (top * width + left) * channels + channel;
    const float* under = above + (top < height - 1 ? width * channels : 0);
    float upper = above[0] + (x - left) * (above[beside] - above[0]);
    float lower = under[0] + (x - left) * (under[beside] - under[0]);
    return upper + (y - top) * (lower - upper);
}

KERNEL augment(Index count, const float* x, const float* augmentations, Index recolour, Index nearest, Index height,
               Index width, Index channels, float* out) {
    EACH(i) {
        Pixel p = pixel_at(i, height, width, channels);
        const float *image = x + p.sample * height * width * channels, *own = augmentations + p.sample * AUGMENTATION_SIZE;
        const float *colour = own + COLOUR, *box = own + ERASED;
        float value = warped(image, own, p, p.channel, nearest, height, width, channels), total = 0;
        if (recolour) {
            for (Index channel = 0; channel < channels && colour[1] != 0; channel++)
                total += warped(image, own, p, channel, nearest, height, width, channels);
            bool erased = p.row >= box[0] && p.column >= box[1] && p.row < box[2] && p.column < box[3];
            value = erased ? 0.5f : colour[0] * value + colour[1] * total / channels + colour[2];
        }
        out[i] = value;
    }
}

// The primitives

KERNEL unary(Index count, const float* x, Index kind, float* out) {
    EACH(i) out[i] = activate(x[i], kind);
}

KERNEL binary(Index count, const float* a, const float* b, const Index* loops, Index depth, Index kind, Index activation,
              float* out) {
    EACH(i) {
        Offsets at = offsets_at(i, loops, depth);
        out[i] = activate(combine(a[at.a], b[at.b], kind), activation);
    }
}

// One stage along the middle of three axes, which leaves `slices` of its `length`.
KERNEL reduce(Index count, const float* x, Index length, Index width, Index slices, Index kind, float scale, float* out) {
    EACH(i) {
        const float* column = x + i / width / slices * length * width + i % width;
        Index first = i / width % slices;
        float result = column[first * width];
        for (Index row = first + slices; row < length; row += slices) result = combine(result, column[row * width], kind);
        out[i] = scale * result;
    }
}

KERNEL copy(Index count, const int* x, Index start, const Index* loops, Index depth, Index out_start, int* out) {
    EACH(i) {
        Offsets at = offsets_at(i, loops, depth);
        out[out_start + at.out] = x[start + at.a];
    }
}

KERNEL matmul(Index count, const float* a, Index a_step, const float* b, Index b_step, Index steps, const Index* loops,
              Index depth, float* out) {
    EACH(i) {
        Offsets at = offsets_at(i, loops, depth);
        double sum = 0;
        for (Index start = 0; start < steps; start += 256) {
            float run = 0;
            for (Index k = start; k < steps && k < start + 256; k++) run += a[at.a + k * a_step] * b[at.b + k * b_step];
            sum += run;
        }
        out[i] = (float)sum;
    }
}

KERNEL take(Index count, const float* x, Index length, Index width, const int* indices, Index picks, float* out) {
    EACH(i) {
        Index index = indices[i / width % picks];
        index += index < 0 ? length : 0;
        out[i] = index >= 0 && index < length ? x[(i / width / picks * length + index) * width + i % width] : nanf("");
    }
}

// Each result looks through all the indices, where scattering would need atomic additions.
KERNEL scatter_add(Index count, const float* dy, const int* indices, Index picks, Index length, Index width, float* dx) {
    EACH(i) {
        Index row = i / width % length;
        float sum = 0;
        for (Index pick = 0; pick < picks; pick++)
            if (indices[pick] == row || indices[pick] == row - length) sum += dy[(i / width / length * picks + pick) * width + i % width];
        dx[i] = sum;
    }
}

KERNEL cast(Index count, float* floats, int* ints, Index to_int) {
    EACH(i) {
        if (!to_int) floats[i] = (float)ints[i];
        else ints[i] = fabsf(floats[i]) < 2147483648.f && rintf(floats[i]) == floats[i] ? (int)floats[i] : -2147483647 - 1;
    }
}

HELPER unsigned scramble(unsigned bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
    return bits ^ (bits >> 16);
}

KERNEL dropout(Index count, const float* x, const int* key, Index sample_size, Index salt, Index least, float scale,
               float* out) {
    EACH(i) {
        unsigned noise = scramble(scramble((unsigned)(key[1] * sample_size + i)) ^ (unsigned)key[0] ^ (unsigned)salt);
        out[i] = (noise >> 8) >= least ? x[i] * scale : 0.f;
    }
}

// Products, and what is fused around them

// For products too small to be worth a call of cuBLAS, which a CUDA graph could not hold. Each of the `slices`
// layers of `out` sums its own share of the depth.
KERNEL product(Index count, const float* a, Index a_row, Index a_step, const float* b, Index b_step, Index b_column,
               Index rows, Index columns, Index depth, Index slices, float* out) {
    EACH(i) {
        Index slice = i / columns / rows;
        const float *left = a + i / columns % rows * a_row, *right = b + i % columns * b_column;
        float sum = 0;
        for (Index k = depth * slice / slices, stop = depth * (slice + 1) / slices; k < stop; k++)
            sum += left[k * a_step] * right[k * b_step];
        out[i] = sum;
    }
}

// One stage of summing each column of (x - x_centre)·(y - y_centre): `slices` rows are left.
KERNEL sum_rows(Index count, const float* x, const float* x_centre, const float* y, const float* y_centre, Index rows,
                Index columns, Index slices, float scale, Index accumulate, float* out) {
    EACH(i) {
        Index column = i % columns;
        float x0 = x_centre ? x_centre[column] : 0.f, y0 = y_centre ? y_centre[column] : 0.f, sum = 0;
        for (Index at = i; at < rows * columns; at += slices * columns) sum += (x[at] - x0) * (y ? y[at] - y0 : 1.f);
        out[i] = scale * sum + (accumulate ? out[i] : 0.f);
    }
}

// [group][pixel][tap], for a convolution as one product for each group.
KERNEL patches(Index count, const float* x, Index height, Index width, Index channels, Index rows, Index columns,
               Index tall, Index wide, Index stride, Index top, Index left, Index dilation, Index groups, float* out) {
    EACH(i) {
        Index each = count / groups, depth = channels / groups;
        Pixel tap = pixel_at(i % each, tall, wide, depth), p = pixel_at(tap.sample, rows, columns, 1);
        Index row = p.row * stride + tap.row * dilation - top, column = p.column * stride + tap.column * dilation - left;
        bool inside = row >= 0 && row < height && column >= 0 && column < width;
        out[i] = inside ? x[((p.sample * height + row) * width + column) * channels + i / each * depth + tap.channel] : 0.f;
    }
}

// Each input value collects from the windows that cover it, where scattering would need atomic additions. With `groups`,
// the source is the gradient of `patches`. Else it has a value for each window: that of a pool, with its winners.
KERNEL collect(Index count, const float* source, const float* winners, Index groups, Index height, Index width,
               Index channels, Index rows, Index columns, Index tall, Index wide, Index stride, Index top, Index left,
               Index dilation, float scale, float* out) {
    EACH(i) {
        Pixel p = pixel_at(i, height, width, channels);
        Index y = p.row + top, x = p.column + left, down = (tall - 1) * dilation, across = (wide - 1) * dilation;
        Index depth = groups ? channels / groups : 1, windows = count / height / width / channels * rows * columns;
        float sum = 0;
        for (Index row = y <= down ? 0 : (y - down - 1) / stride + 1; row < rows && row * stride <= y; row++)
            for (Index column = x <= across ? 0 : (x - across - 1) / stride + 1; column < columns && column * stride <= x; column++) {
                if ((y - row * stride) % dilation || (x - column * stride) % dilation) continue;
                Index window = (p.sample * rows + row) * columns + column;
                Index tap = (y - row * stride) / dilation * wide + (x - column * stride) / dilation;
                Index at = groups ? ((p.channel / depth * windows + window) * tall * wide + tap) * depth + p.channel % depth
                                  : window * channels + p.channel;
                if (!winners || winners[at] == (float)tap) sum += source[at];
            }
        out[i] = scale * sum;
    }
}

// Pooling, and with it a layer's bias and activation. A 1x1 window leaves only those.
KERNEL pool(Index count, const float* x, Index height, Index width, Index channels, Index rows, Index columns,
            Index tall, Index wide, Index stride, Index top, Index left, Index largest, float scale, const float* bias,
            Index kind, float* out, float* winners) {
    EACH(i) {
        Pixel p = pixel_at(i, rows, columns, channels);
        float result = 0, winner = -1;
        for (Index down = 0; down < tall; down++) {
            float row_sum = 0;
            for (Index across = 0; across < wide; across++) {
                Index row = p.row * stride + down - top, column = p.column * stride + across - left;
                if (row < 0 || row >= height || column < 0 || column >= width) continue;
                float value = x[((p.sample * height + row) * width + column) * channels + p.channel];
                if (!largest) row_sum += value;
                else if (winner < 0 || value > result || value != value) result = value, winner = (float)(down * wide + across);
            }
            result += row_sum;
        }
        out[i] = activate(scale * result + (bias ? bias[p.channel] : 0.f), kind);
        if (winners) winners[i] = winner;
    }
}

// The gradient before an activation and, with `winners`, before a max pool of that `size` too.
KERNEL epilogue_backward(Index count, const float* y, const float* dy, const float* winners, Index rows, Index columns,
                Index channels, Index size, Index kind, float* dz) {
    EACH(i) {
        Index at = i;
        bool won = true;
        if (winners) {
            Pixel p = pixel_at(i, rows * size, columns * size, channels);
            at = ((p.sample * rows + p.row / size) * columns + p.column / size) * channels + p.channel;
            won = winners[at] == (float)(p.row % size * size + p.column % size);
        }
        dz[i] = won ? dy[at] * derivative(y[at], kind) : 0.f;
    }
}

// Row by row

// For each row: its maximum, its ln Σ exp(x - maximum), and its sum of `other`.
KERNEL row_terms(Index count, const float* x, const float* other, Index size, float* terms) {
    EACH(i) {
        float peak = x[i * size];
        double exponentials = 0, sum = 0;
        for (Index at = i * size; at < (i + 1) * size; at++) peak = fmaxf(peak, x[at]);
        for (Index at = i * size; at < (i + 1) * size; at++) exponentials += expf(x[at] - peak), sum += other ? other[at] : 0.f;
        terms[3 * i] = peak, terms[3 * i + 1] = logf((float)exponentials), terms[3 * i + 2] = (float)sum;
    }
}

HELPER float surprise(float x, const float* terms) { return (terms[0] - x) + terms[1]; }

KERNEL softmax(Index count, const float* x, const float* terms, Index size, float* out) {
    EACH(i) out[i] = expf(-surprise(x[i], terms + 3 * (i / size)));
}

KERNEL row_products(Index count, const float* a, const float* b, Index size, float* out) {
    EACH(i) {
        double sum = 0;
        for (Index at = i * size; at < (i + 1) * size; at++) sum += a[at] * b[at];
        out[i] = (float)sum;
    }
}

KERNEL softmax_backward(Index count, const float* y, const float* dy, const float* averages, Index size, float* dx) {
    EACH(i) dx[i] = y[i] * (dy[i] - averages[i / size]);
}

KERNEL top_mask(Index count, const float* x, Index size, Index keep, float* out) {
    EACH(i) {
        Index ahead = 0, first = i / size * size;
        for (Index at = first; at < first + size && ahead < keep; at++) ahead += x[at] > x[i] || (x[at] == x[i] && at < i);
        out[i] = ahead < keep ? 1.f : 0.f;
    }
}

// Normalisation

KERNEL follow(Index count, const float* mean, const float* variance, float unbias, float* running_mean,
              float* running_variance) {
    EACH(i) {
        running_mean[i] += NORM_MOMENTUM * (mean[i] - running_mean[i]);
        running_variance[i] += NORM_MOMENTUM * (variance[i] * unbias - running_variance[i]);
    }
}

HELPER float inverse_deviation(float variance, float epsilon) { return 1.f / sqrtf(variance + epsilon); }

// The layer's output or, given `dy`, the gradient before its activation.
KERNEL normalize(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                 const float* bias, float epsilon, const float* dy, Index channels, Index kind, Index saves_input, float* out) {
    EACH(i) {
        Index c = i % channels;
        float z = (x[i] - mean[c]) * inverse_deviation(variance[c], epsilon) * gain[c] + bias[c], y = activate(z, kind);
        out[i] = dy ? dy[i] * derivative(saves_input ? z : y, kind) : y;
    }
}

KERNEL standardise(Index count, const float* variance, float epsilon, float* values) {
    EACH(i) values[i] *= inverse_deviation(variance[i], epsilon);
}

KERNEL normalize_backward(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                          float epsilon, const float* dz, const float* dgain, const float* dbias, Index channels, float weight, float* dx) {
    EACH(i) {
        Index c = i % channels;
        float inverse = inverse_deviation(variance[c], epsilon);
        dx[i] = gain[c] * inverse * (dz[i] - weight * (dbias[c] + (x[i] - mean[c]) * inverse * dgain[c]));
    }
}

// Losses. Each kernel gives a value's term of the loss or, given `upstream`, its gradient.

KERNEL loss(Index count, const float* y, const float* target, const float* weights, const float* terms,
            const float* upstream, Index size, Index kind, float keep, float spread, float cap, float scale, float* out) {
    EACH(i) {
        float wanted = keep * target[i] + spread, miss = y[i] - wanted, result;
        if (kind == ENTROPY) {
            const float* own = terms + 3 * (i / size);
            float s = surprise(y[i], own);
            result = upstream ? (keep * own[2] + size * spread) * expf(-s) - wanted : wanted * (s > cap ? cap : s);
        } else if (kind == BINARY) {
            result = upstream ? logistic(y[i]) - wanted : softplus(y[i]) - y[i] * wanted;
        } else if (kind == MAE) {
            result = upstream ? sign(miss) : fabsf(miss);
        } else {
            result = upstream ? 2 * miss : miss * miss;
        }
        out[i] = result * scale * (weights ? weights[i / size] : 1.f) * (upstream ? upstream[0] : 1.f);
    }
}

// Optimizers

KERNEL clip_factor(Index count, const float* squares, float limit, float* out) {
    EACH(i) {
        float factor = limit / (sqrtf(squares[i]) + 1e-6f);
        out[i] = factor > 1 ? 1.f : factor;
    }
}

KERNEL blend(Index count, const float* x, const float* share, float* average) {
    EACH(i) average[i] += share[0] * (x[i] - average[i]);
}

KERNEL update(Index count, Index rule, float momentum, float fresh, float epsilon, float l1, float l2, float decay,
              float lr_factor, const float* coefficients, const float* factor, const float* used, Index width, float* dw,
              float* w, float* mean, float* square) {
    EACH(i) {
        if (used && used[i / width] == 0) continue;
        float rate = lr_factor * coefficients[0], g = factor[0] * dw[i] + l1 * sign(w[i]) + l2 * w[i], root = 1, step;
        if (rule == ADAM || rule == RMSPROP) {
            square[i] += fresh * (g * g - square[i]);
            root = sqrtf(square[i] * coefficients[2]) + epsilon;
        }
        if (rule == GRADIENT) {
            step = mean[i] = rate * g + momentum * mean[i];
        } else if (rule == ADAM) {
            mean[i] += (1 - momentum) * (g - mean[i]);
            step = rate * coefficients[1] * mean[i] / root;
        } else {
            mean[i] = momentum * mean[i] + g / root;
            step = rate * mean[i];
        }
        w[i] -= rate * decay * w[i] + step;
        if (used) dw[i] = 0;
    }
}

// A thread for each column, so that no two add to one place.
KERNEL add_rows(Index count, const float* dy, const int* indices, Index picks, Index rows, Index width, float* dw, float* used) {
    EACH(i) for (Index pick = 0; pick < picks; pick++) {
        Index row = indices[pick];
        if (row < 0 || row >= rows) continue;
        dw[row * width + i] += dy[pick * width + i];
        if (i == 0) used[row] = 1;
    }
}

// Recurrence: one position, with a thread for each value of the states

KERNEL advance(Index count, Index cell, const float* z, const float* b, const float* x, const float* mask, Index step,
               Index length, Index size, float* h, float* c, float* out, float* gates, float* kept) {
    EACH(i) {
        Index many = cell == LSTM ? 4 : 3, at = i % size, place = i / size * length + step, wide = place * many * size + at;
        float own[4], opened[4], fresh, memory;
        for (Index gate = 0; gate < many; gate++)
            own[gate] = z[(i / size * many + gate) * size + at] + (b ? b[gate * size + at] : 0.f);
        bool live = !mask || mask[place] != 0;
        opened[0] = logistic(own[0] + x[wide]), opened[1] = logistic(own[1] + x[wide + size]);
        if (cell == LSTM) {
            opened[2] = tanhf(own[2] + x[wide + 2 * size]), opened[3] = logistic(own[3] + x[wide + 3 * size]);
            memory = c[i] = live ? opened[1] * c[i] + opened[0] * opened[2] : c[i];
            fresh = opened[3] * tanhf(memory);
        } else {
            memory = own[2], opened[2] = tanhf(x[wide + 2 * size] + opened[0] * memory);
            fresh = opened[2] + opened[1] * (h[i] - opened[2]);
        }
        for (Index gate = 0; gate < many; gate++) gates[wide + gate * size] = opened[gate];
        kept[place * size + at] = memory;
        out[place * size + at] = h[i] = live ? fresh : h[i];
    }
}

// `through` is the state's gradient by way of the weights, and `dh` the rest of it.
KERNEL retreat(Index count, Index cell, const float* mask, const float* earlier, const float* gates, const float* kept,
               const float* dy, Index step, Index before_step, Index length, Index size, const float* through, float* dh,
               float* dc, float* back, float* dx, float* dz) {
    EACH(i) {
        Index many = cell == LSTM ? 4 : 3, at = i % size, place = i / size * length + step, wide = place * many * size + at;
        bool live = !mask || mask[place] != 0, is_first = before_step < 0 || before_step >= length;
        float before = is_first ? 0.f : earlier[(place - step + before_step) * size + at], memory = kept[place * size + at];
        float total = dh[i] + through[i] + dy[place * size + at], d[4];
        float first = gates[wide], second = gates[wide + size], third = gates[wide + 2 * size];
        if (cell == LSTM) {
            float fourth = gates[wide + 3 * size], t = tanhf(memory), inner = dc[i] + total * fourth * (1 - t * t);
            d[0] = inner * third * first * (1 - first), d[1] = inner * before * second * (1 - second);
            d[2] = inner * first * (1 - third * third), d[3] = total * t * fourth * (1 - fourth);
            dc[i] = live ? inner * second : dc[i], dh[i] = live ? 0.f : total;
        } else {
            d[2] = total * (1 - second) * (1 - third * third), d[1] = total * (before - third) * second * (1 - second);
            d[0] = d[2] * memory * first * (1 - first), dh[i] = live ? total * second : total;
        }
        for (Index gate = 0; gate < many; gate++) {
            float value = dx[wide + gate * size] = live ? d[gate] : 0.f;
            value = back[(i / size * many + gate) * size + at] = cell == GRU && gate == 2 ? value * first : value;
            if (dz) dz[wide + gate * size] = value;
        }
    }
}
