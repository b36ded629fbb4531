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

// The names in capitals come from backends/types.py, which the loader puts in front of this file.

HELPER float sign(float x) { return x > 0 ? 1.f : x < 0 ? -1.f : x; }
HELPER float logistic(float x) { return (x < 0 ? expf(x) : 1.f) / (1.f + expf(-fabsf(x))); }
HELPER float softplus(float x) { return (x < 0 ? 0.f : x) + log1pf(expf(-fabsf(x))); }
HELPER float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

HELPER float activate(float x, Index kind) {
    switch (kind) {
        case RELU: return x < 0 ? 0.f : x;
        case LEAKY: return x < 0 ? LEAK * x : x;
        case LOGISTIC: return logistic(x);
        case TH: return tanhf(x);
        case SOFTPLUS: return softplus(x);
        case GELU: return x * normal_cdf(x);
        default: return x;
    }
}

// In terms of the output; only GELU needs its input.
HELPER float slope(float y, Index kind) {
    switch (kind) {
        case RELU: return y > 0 ? 1.f : 0.f;
        case LEAKY: return y > 0 ? 1.f : LEAK;
        case LOGISTIC: return y * (1.f - y);
        case TH: return 1.f - y * y;
        case SOFTPLUS: return -expm1f(-y);
        case GELU: return normal_cdf(y) + y * 0.39894228f * expf(-0.5f * y * y);
        default: return 1.f;
    }
}

struct Pixel { Index sample, row, column, channel; };

HELPER Pixel pixel_at(Index i, Index rows, Index columns, Index channels) {
    Pixel p = {i / channels / columns / rows, i / channels / columns % rows, i / channels % columns, i % channels};
    return p;
}

// Moving data

KERNEL fill(Index count, float value, float* out) {
    EACH(i) out[i] = value;
}

KERNEL copy_block(Index count, const float* x, Index start, Index row_step, Index column_step, Index columns,
                  float* out, Index out_start, Index out_step) {
    EACH(i) out[out_start + i / columns * out_step + i % columns] = x[start + i / columns * row_step + i % columns * column_step];
}

KERNEL take_row(Index count, const int* table, const int* cursor, int* out) {
    EACH(i) out[i] = table[cursor[0] * count + i];
}

KERNEL append(Index count, const float* value, int* cursor, float* out) {
    EACH(i) out[cursor[0]++] = value[0];
}

KERNEL gather(Index count, const float* samples, const int* picks, Index height, Index width, Index channels,
              Index moves, float* out) {
    EACH(i) {
        Pixel p = pixel_at(i, height, width, channels);
        const int* pick = picks + 4 * p.sample;
        Index row = p.row - moves * pick[2], column = p.column - moves * pick[3];
        bool inside = row >= 0 && row < height && column >= 0 && column < width;
        if (moves && pick[1]) column = width - 1 - column;
        out[i] = inside ? samples[((pick[0] * height + row) * width + column) * channels + p.channel] : 0.f;
    }
}

// Element by element

KERNEL add(Index count, const float* a, const float* b, Index kind, float* out) {
    EACH(i) out[i] = activate(b ? a[i] + b[i] : a[i], kind);
}

KERNEL multiply(Index count, const float* a, const float* b, float* out) {
    EACH(i) out[i] = a[i] * b[i];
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

// [pixel][tap], for a convolution as one product.
KERNEL patches(Index count, const float* x, Index height, Index width, Index channels, Index rows, Index columns,
               Index tall, Index wide, Index stride, Index top, Index left, float* out) {
    EACH(i) {
        Pixel tap = pixel_at(i, tall, wide, channels), p = pixel_at(tap.sample, rows, columns, 1);
        Index row = p.row * stride + tap.row - top, column = p.column * stride + tap.column - left;
        bool inside = row >= 0 && row < height && column >= 0 && column < width;
        out[i] = inside ? x[((p.sample * height + row) * width + column) * channels + tap.channel] : 0.f;
    }
}

// Each input value collects from the windows that cover it, where scattering would need atomic additions. The source
// holds a value for each tap (the gradient of `patches`) or one for each window (that of a pool, with its winners).
KERNEL collect(Index count, const float* source, const float* winners, Index per_tap, Index height, Index width,
               Index channels, Index rows, Index columns, Index tall, Index wide, Index stride, Index top, Index left,
               float scale, float* out) {
    EACH(i) {
        Pixel p = pixel_at(i, height, width, channels);
        Index y = p.row + top, x = p.column + left;
        float sum = 0;
        for (Index row = y < tall ? 0 : (y - tall) / stride + 1; row < rows && row * stride <= y; row++)
            for (Index column = x < wide ? 0 : (x - wide) / stride + 1; column < columns && column * stride <= x; column++) {
                Index window = (p.sample * rows + row) * columns + column;
                Index tap = (y - row * stride) * wide + x - column * stride;
                Index at = (per_tap ? window * tall * wide + tap : window) * channels + p.channel;
                if (!winners || winners[at] == (float)tap) sum += source[at];
            }
        out[i] = scale * sum;
    }
}

// Pooling, and with it a layer's bias and activation. A 1x1 window leaves only those.
KERNEL pool(Index count, const float* x, Index height, Index width, Index channels, Index rows, Index columns,
            Index tall, Index wide, Index stride, Index largest, float scale, const float* bias, Index kind,
            float* out, float* winners) {
    EACH(i) {
        Pixel p = pixel_at(i, rows, columns, channels);
        const float* corner = x + ((p.sample * height + p.row * stride) * width + p.column * stride) * channels + p.channel;
        float result = corner[0], winner = 0;
        for (Index tap = 1; tap < tall * wide; tap++) {
            float value = corner[(tap / wide * width + tap % wide) * channels];
            if (!largest) result += value;
            else if (value > result || value != value) result = value, winner = (float)tap;
        }
        out[i] = activate(scale * result + (bias ? bias[p.channel] : 0.f), kind);
        if (winners) winners[i] = winner;
    }
}

// The gradient before an activation and, with `winners`, before a max pool of that `size` too.
KERNEL unfinish(Index count, const float* y, const float* dy, const float* winners, Index rows, Index columns,
                Index channels, Index size, Index kind, float* dz) {
    EACH(i) {
        Index at = i;
        bool won = true;
        if (winners) {
            Pixel p = pixel_at(i, rows * size, columns * size, channels);
            at = ((p.sample * rows + p.row / size) * columns + p.column / size) * channels + p.channel;
            won = winners[at] == (float)(p.row % size * size + p.column % size);
        }
        dz[i] = won ? dy[at] * slope(y[at], kind) : 0.f;
    }
}

// Row by row

// For each row: its maximum, its ln Σ exp(x - maximum), and its sum of `other`.
KERNEL row_terms(Index count, const float* x, const float* other, Index size, float* terms) {
    EACH(i) {
        float peak = x[i * size], exponentials = 0, sum = 0;
        for (Index at = i * size; at < (i + 1) * size; at++) peak = fmaxf(peak, x[at]);
        for (Index at = i * size; at < (i + 1) * size; at++) exponentials += expf(x[at] - peak), sum += other ? other[at] : 0.f;
        terms[3 * i] = peak, terms[3 * i + 1] = logf(exponentials), terms[3 * i + 2] = sum;
    }
}

HELPER float surprise(float x, const float* terms) { return (terms[0] - x) + terms[1]; }

KERNEL softmax(Index count, const float* x, const float* terms, Index size, float* out) {
    EACH(i) out[i] = expf(-surprise(x[i], terms + 3 * (i / size)));
}

// out[r][i] = Σ_k grid[r][i·step + k·inner]·b[r][k], in rows of `size` and `depth`.
KERNEL row_products(Index count, const float* grid, Index step, Index inner, const float* b, Index size, Index depth,
                    float* out) {
    EACH(i) {
        float sum = 0;
        for (Index k = 0; k < depth; k++) sum += grid[i / size * size * depth + i % size * step + k * inner] * b[i / size * depth + k];
        out[i] = sum;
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

KERNEL outer(Index count, const float* a, const float* b, Index a_size, Index b_size, float* out) {
    EACH(i) out[i] = a[i / a_size / b_size * a_size + i % a_size] * b[i / a_size];
}

// Normalisation

KERNEL follow(Index count, const float* mean, const float* variance, float unbias, float* running_mean,
              float* running_variance) {
    EACH(i) {
        running_mean[i] += NORM_MOMENTUM * (mean[i] - running_mean[i]);
        running_variance[i] += NORM_MOMENTUM * (variance[i] * unbias - running_variance[i]);
    }
}

HELPER float inverse_deviation(float variance) { return 1.f / sqrtf(variance + NORM_EPSILON); }

// The layer's output or, given `dy`, the gradient before its activation.
KERNEL normalize(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                 const float* bias, const float* dy, Index channels, Index kind, float* out) {
    EACH(i) {
        Index c = i % channels;
        float y = activate((x[i] - mean[c]) * inverse_deviation(variance[c]) * gain[c] + bias[c], kind);
        out[i] = dy ? dy[i] * slope(y, kind) : y;
    }
}

KERNEL narrow(Index count, const float* variance, float* values) {
    EACH(i) values[i] *= inverse_deviation(variance[i]);
}

KERNEL normalize_backward(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                          const float* dz, const float* dgain, const float* dbias, Index channels, float weight, float* dx) {
    EACH(i) {
        Index c = i % channels;
        float inverse = inverse_deviation(variance[c]);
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

KERNEL sparsity(Index count, const float* means, const float* upstream, Index units, float rho, float scale, float* out) {
    EACH(i) {
        float mean = fminf(fmaxf(means[i % units], 1e-6f), 1.f - 1e-6f);
        out[i] = scale * (upstream ? upstream[0] * ((1 - rho) / (1 - mean) - rho / mean)
                                   : rho * logf(rho / mean) + (1 - rho) * logf((1 - rho) / (1 - mean)));
    }
}

// Optimizers

KERNEL clip_factor(Index count, const float* squares, float limit, float* out) {
    EACH(i) {
        float factor = limit / (sqrtf(squares[i]) + 1e-6f);
        out[i] = factor > 1 ? 1.f : factor;
    }
}

KERNEL update(Index count, Index rule, float momentum, float fresh, float epsilon, float l1, float l2, float decay,
              const float* pace, const float* factor, const float* dw, float* w, float* mean, float* square) {
    EACH(i) {
        float rate = pace[0], g = factor[0] * dw[i] + l1 * sign(w[i]) + l2 * w[i], root = 1, step;
        if (rule == ADAM || rule == RMSPROP) {
            square[i] += fresh * (g * g - square[i]);
            root = sqrtf(square[i] * pace[2]) + epsilon;
        }
        if (rule == GRADIENT) {
            step = mean[i] = rate * g + momentum * mean[i];
        } else if (rule == ADAM) {
            mean[i] += (1 - momentum) * (g - mean[i]);
            step = rate * pace[1] * mean[i] / root;
        } else {
            mean[i] = momentum * mean[i] + g / root;
            step = rate * mean[i];
        }
        w[i] -= rate * decay * w[i] + step;
    }
}
