// The GPU's kernels. Each thread makes one result and none waits for another, so results are reproducible, sums
// go in stages, and the same source runs as a plain loop on the host, where the tests check it.
// The first argument is the number of results. A null pointer is an argument that is left out. A tap is one position
// in a filter or in a pooling window.
// backends/reference.py says what each of the backend's methods computes, and gpu/backend.py which kernels it launches.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define HELPER __device__ __forceinline__
#define FOR_EACH(i) \
    for (Index i = blockIdx.x * (Index)blockDim.x + threadIdx.x; i < count; i += (Index)gridDim.x * blockDim.x)
#else
#include <math.h>
#define KERNEL extern "C" void
#define HELPER static inline
#define FOR_EACH(i) for (Index i = count - 1; i >= 0; i--)  // backwards, so that nothing can rely on the order
#endif

typedef long long Index;

// Constants that are not defined here come from backends/functions.py and types.py: the loader puts them in front.
#define SQRT_HALF 0.70710678f
#define INVERSE_SQRT_2PI 0.39894228f
#define INT32_LIMIT 2147483648.f
#define INT32_LOWEST (-2147483647 - 1)
#define FLOAT32_RUN 256  // products that are summed as floats, before the sum goes on as a double

// Element-wise functions

HELPER float sign(float x) {
    if (x > 0) return 1.f;
    return x < 0 ? -1.f : x;
}

HELPER float clamp_to(float x, float upper) {
    if (x < 0) return 0.f;
    return x > upper ? upper : x;
}

HELPER float logistic(float x) { return (x < 0 ? expf(x) : 1.f) / (1.f + expf(-fabsf(x))); }
HELPER float softplus(float x) { return (x < 0 ? 0.f : x) + log1pf(expf(-fabsf(x))); }
HELPER float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * SQRT_HALF); }

HELPER float apply_unary(float x, Index function) {
    switch (function) {
        case RELU: return x < 0 ? 0.f : x;
        case LEAKY: return x < 0 ? LEAK * x : x;
        case LOGISTIC: return logistic(x);
        case TH: return tanhf(x);
        case SOFTPLUS: return softplus(x);
        case GELU: return x * normal_cdf(x);
        case SILU: return x * logistic(x);
        case RELU6: return clamp_to(x, 6.f);
        case HARDSIGMOID: return clamp_to(x / 6.f + 0.5f, 1.f);
        case HARDSWISH: return x * clamp_to(x / 6.f + 0.5f, 1.f);
        case ABS: return fabsf(x);
        case EXP: return expf(x);
        case LOG: return logf(x);
        case SQRT: return sqrtf(x);
        case SIN: return sinf(x);
        case COS: return cosf(x);
        default: return x;
    }
}

// `saved` is what the forward pass saves for this function: its output, or for some its input.
HELPER float derivative(float saved, Index function) {
    switch (function) {
        case RELU: return saved > 0 ? 1.f : 0.f;
        case LEAKY: return saved > 0 ? 1.f : LEAK;
        case LOGISTIC: return saved * (1.f - saved);
        case TH: return 1.f - saved * saved;
        case SOFTPLUS: return -expm1f(-saved);
        case GELU: return normal_cdf(saved) + saved * INVERSE_SQRT_2PI * expf(-0.5f * saved * saved);
        case SILU: return logistic(saved) * (1.f + saved * logistic(-saved));
        case RELU6: return saved > 0 && saved < 6 ? 1.f : 0.f;
        case HARDSIGMOID: return saved > 0 && saved < 1 ? 1.f / 6.f : 0.f;
        case HARDSWISH:
            if (fabsf(saved) < 3) return saved / 3.f + 0.5f;
            return saved > 0 ? 1.f : 0.f;
        case ABS: return sign(saved);
        case EXP: return saved;
        case LOG: return 1.f / saved;
        case SQRT: return 0.5f / saved;
        case SIN: return cosf(saved);
        case COS: return -sinf(saved);
        default: return 1.f;
    }
}

HELPER float apply_binary(float a, float b, Index function) {
    switch (function) {
        case ADD: return a + b;
        case SUBTRACT: return a - b;
        case MULTIPLY: return a * b;
        case DIVIDE: return a / b;
        case POWER: return powf(a, b);
        case MAXIMUM: return a > b || a != a ? a : b;  // a NaN wins
        case MINIMUM: return a < b || a != a ? a : b;
        case LESS: return a < b;
        case LESS_EQUAL: return a <= b;
        case EQUAL: return a == b;
        default: return b != 0 ? a : 0.f;  // MASK
    }
}

// Indexing

// The words of one loop in a table of `loops`, which has the outermost first.
enum { LOOP_LENGTH, A_STRIDE, B_STRIDE, OUT_STRIDE, LOOP_WORDS };

struct Offsets { Index a, b, out; };

// Where result `i` lies in each operand.
HELPER Offsets offsets_at(Index i, const Index* loops, Index loop_count) {
    Offsets offsets = {0, 0, 0};
    for (const Index* loop = loops + LOOP_WORDS * loop_count - LOOP_WORDS; loop >= loops; loop -= LOOP_WORDS) {
        Index position = i % loop[LOOP_LENGTH];
        offsets.a += position * loop[A_STRIDE];
        offsets.b += position * loop[B_STRIDE];
        offsets.out += position * loop[OUT_STRIDE];
        i /= loop[LOOP_LENGTH];
    }
    return offsets;
}

struct Pixel { Index sample, row, column, channel; };

// The coordinates of value `i` in a batch of images.
HELPER Pixel unravel(Index i, Index height, Index width, Index channels) {
    Pixel p = {i / channels / width / height, i / channels / width % height, i / channels % width, i % channels};
    return p;
}

// Feeding a training step

KERNEL fill(Index count, float value, float* out) {
    FOR_EACH(i) out[i] = value;
}

KERNEL take_row(Index count, const int* table, const int* cursor, int* out) {
    FOR_EACH(i) out[i] = table[cursor[0] * count + i];
}

KERNEL append(Index count, const float* value, int* cursor, float* out) {
    FOR_EACH(i) out[cursor[0]++] = value[0];
}

// The samples are in whichever of the first three is not null.
KERNEL gather(Index count, const float* floats, const unsigned char* pixels, const int* ints, const int* rows,
              Index size, float* out) {
    FOR_EACH(i) {
        Index offset = rows[i / size] * size + i % size;
        if (floats) out[i] = floats[offset];
        else if (pixels) out[i] = pixels[offset] / 255.f;
        else out[i] = (float)ints[offset];
    }
}

// One channel of the warped image at pixel `p`. `matrix` is the 2x3 affine map to where it is sampled.
HELPER float sample_warped(const float* image, const float* matrix, Pixel p, Index channel, Index nearest, Index height,
                           Index width, Index channels) {
    float y = matrix[0] * p.row + matrix[1] * p.column + matrix[2];
    float x = matrix[3] * p.row + matrix[4] * p.column + matrix[5];
    if (!(y >= -0.5f && y <= height - 0.5f && x >= -0.5f && x <= width - 0.5f)) return 0.f;
    y = clamp_to(y, height - 1);
    x = clamp_to(x, width - 1);
    if (nearest) {
        y = rintf(y);
        x = rintf(x);
    }

    Index top = (Index)y;
    Index left = (Index)x;
    Index right = left < width - 1 ? channels : 0;
    const float* above = image + (top * width + left) * channels + channel;
    const float* below = above + (top < height - 1 ? width * channels : 0);
    float upper = above[0] + (x - left) * (above[right] - above[0]);
    float lower = below[0] + (x - left) * (below[right] - below[0]);
    return upper + (y - top) * (lower - upper);
}

enum { GAIN = COLOUR, MIX, OFFSET };
enum { ERASED_TOP = ERASED, ERASED_LEFT, ERASED_BOTTOM, ERASED_RIGHT };

KERNEL augment(Index count, const float* x, const float* augmentations, Index recolour, Index nearest, Index height,
               Index width, Index channels, float* out) {
    FOR_EACH(i) {
        Pixel p = unravel(i, height, width, channels);
        const float* image = x + p.sample * height * width * channels;
        const float* parameters = augmentations + p.sample * AUGMENTATION_SIZE;
        float value = sample_warped(image, parameters, p, p.channel, nearest, height, width, channels);
        if (recolour) {
            float total = 0;
            for (Index channel = 0; channel < channels && parameters[MIX] != 0; channel++)
                total += sample_warped(image, parameters, p, channel, nearest, height, width, channels);
            bool is_erased = p.row >= parameters[ERASED_TOP] && p.column >= parameters[ERASED_LEFT] &&
                             p.row < parameters[ERASED_BOTTOM] && p.column < parameters[ERASED_RIGHT];
            value = is_erased ? ERASED_GREY
                              : parameters[GAIN] * value + parameters[MIX] * total / channels + parameters[OFFSET];
        }
        out[i] = value;
    }
}

// The primitives

KERNEL unary(Index count, const float* x, Index function, float* out) {
    FOR_EACH(i) out[i] = apply_unary(x[i], function);
}

KERNEL binary(Index count, const float* a, const float* b, const Index* loops, Index loop_count, Index function,
              Index activation, float* out) {
    FOR_EACH(i) {
        Offsets offsets = offsets_at(i, loops, loop_count);
        out[i] = apply_unary(apply_binary(a[offsets.a], b[offsets.b], function), activation);
    }
}

// One stage of a reduction along the middle of three axes, which takes its `length` down to `partial_count`.
KERNEL reduce(Index count, const float* x, Index length, Index width, Index partial_count, Index function, float scale,
              float* out) {
    FOR_EACH(i) {
        const float* column = x + i / width / partial_count * length * width + i % width;
        Index first_row = i / width % partial_count;
        float result = column[first_row * width];
        for (Index row = first_row + partial_count; row < length; row += partial_count)
            result = apply_binary(result, column[row * width], function);
        out[i] = scale * result;
    }
}

KERNEL copy(Index count, const int* x, Index start, const Index* loops, Index loop_count, Index out_start, int* out) {
    FOR_EACH(i) {
        Offsets offsets = offsets_at(i, loops, loop_count);
        out[out_start + offsets.out] = x[start + offsets.a];
    }
}

KERNEL batched_matmul(Index count, const float* a, Index a_k_stride, const float* b, Index b_k_stride, Index depth,
                      const Index* loops, Index loop_count, float* out) {
    FOR_EACH(i) {
        Offsets offsets = offsets_at(i, loops, loop_count);
        double sum = 0;
        for (Index start = 0; start < depth; start += FLOAT32_RUN) {
            float run_sum = 0;
            for (Index k = start; k < depth && k < start + FLOAT32_RUN; k++)
                run_sum += a[offsets.a + k * a_k_stride] * b[offsets.b + k * b_k_stride];
            sum += run_sum;
        }
        out[i] = (float)sum;
    }
}

KERNEL take(Index count, const float* x, Index length, Index width, const int* indices, Index index_count, float* out) {
    FOR_EACH(i) {
        Index index = indices[i / width % index_count];
        index += index < 0 ? length : 0;
        bool is_valid = index >= 0 && index < length;
        out[i] = is_valid ? x[(i / width / index_count * length + index) * width + i % width] : nanf("");
    }
}

// Each result looks through all the indices, where scattering would need atomic additions.
KERNEL scatter_add(Index count, const float* dy, const int* indices, Index index_count, Index length, Index width,
                   float* dx) {
    FOR_EACH(i) {
        Index row = i / width % length;
        float sum = 0;
        for (Index position = 0; position < index_count; position++) {
            if (indices[position] == row || indices[position] == row - length)
                sum += dy[(i / width / length * index_count + position) * width + i % width];
        }
        dx[i] = sum;
    }
}

KERNEL cast(Index count, float* floats, int* ints, Index to_int) {
    FOR_EACH(i) {
        if (!to_int) {
            floats[i] = (float)ints[i];
        } else {
            bool is_representable = fabsf(floats[i]) < INT32_LIMIT && rintf(floats[i]) == floats[i];
            ints[i] = is_representable ? (int)floats[i] : INT32_LOWEST;
        }
    }
}

// MurmurHash3's finaliser.
HELPER unsigned hash32(unsigned bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
    return bits ^ (bits >> 16);
}

KERNEL dropout(Index count, const float* x, const int* key, Index sample_size, Index salt, Index threshold, float scale,
               float* out) {
    FOR_EACH(i) {
        unsigned counter = (unsigned)(key[1] * sample_size + i);
        unsigned random_bits = hash32(hash32(counter) ^ (unsigned)key[0] ^ (unsigned)salt);
        out[i] = (random_bits >> 8) >= threshold ? x[i] * scale : 0.f;
    }
}

// Products, and what is fused around them

// For products too small to be worth a call of cuBLAS, which a CUDA graph could not hold. It splits k: `out` is
// `partial_count` matrices, each of which sums its own part of the depth.
KERNEL small_matmul(Index count, const float* a, Index a_row_stride, Index a_k_stride, const float* b, Index b_k_stride,
                    Index b_column_stride, Index rows, Index columns, Index depth, Index partial_count, float* out) {
    FOR_EACH(i) {
        Index partial = i / columns / rows;
        const float* a_row = a + i / columns % rows * a_row_stride;
        const float* b_column = b + i % columns * b_column_stride;
        Index start = depth * partial / partial_count;
        Index stop = depth * (partial + 1) / partial_count;
        float sum = 0;
        for (Index k = start; k < stop; k++) sum += a_row[k * a_k_stride] * b_column[k * b_k_stride];
        out[i] = sum;
    }
}

// One stage of summing each column of (x - x_centre)·(y - y_centre), which leaves `partial_count` rows.
KERNEL sum_rows(Index count, const float* x, const float* x_centre, const float* y, const float* y_centre, Index rows,
                Index columns, Index partial_count, float scale, Index accumulate, float* out) {
    FOR_EACH(i) {
        Index column = i % columns;
        float x0 = x_centre ? x_centre[column] : 0.f;
        float y0 = y_centre ? y_centre[column] : 0.f;
        float sum = 0;
        for (Index j = i; j < rows * columns; j += partial_count * columns) sum += (x[j] - x0) * (y ? y[j] - y0 : 1.f);
        out[i] = scale * sum + (accumulate ? out[i] : 0.f);
    }
}

// The input's patches as [group][output pixel][weight], which makes a convolution one product for each group.
KERNEL im2col(Index count, const float* x, Index height, Index width, Index channels, Index out_height, Index out_width,
              Index kernel_height, Index kernel_width, Index stride, Index top, Index left, Index dilation,
              Index groups, float* out) {
    FOR_EACH(i) {
        Index group_size = count / groups;
        Index group_channels = channels / groups;
        Pixel tap = unravel(i % group_size, kernel_height, kernel_width, group_channels);  // its sample is the patch
        Pixel p = unravel(tap.sample, out_height, out_width, 1);
        Index row = p.row * stride + tap.row * dilation - top;
        Index column = p.column * stride + tap.column * dilation - left;
        bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
        Index pixel = (p.sample * height + row) * width + column;
        out[i] = is_inside ? x[pixel * channels + i / group_size * group_channels + tap.channel] : 0.f;
    }
}

// The first window along an axis that reaches `position`. `reach` is the distance from its first tap to its last.
HELPER Index first_window(Index position, Index reach, Index stride) {
    return position <= reach ? 0 : (position - reach - 1) / stride + 1;
}

// Each input value sums over the windows that cover it, where scattering would need atomic additions. With `groups`,
// the source is the gradient of `im2col`. Otherwise it has a pixel for each window, as a pool's gradient has, and
// with `argmax` only the tap that held the window's maximum receives it.
KERNEL col2im(Index count, const float* source, const float* argmax, Index groups, Index height, Index width,
              Index channels, Index out_height, Index out_width, Index kernel_height, Index kernel_width, Index stride,
              Index top, Index left, Index dilation, float scale, float* out) {
    FOR_EACH(i) {
        Pixel p = unravel(i, height, width, channels);
        Index y = p.row + top;
        Index x = p.column + left;
        Index y_reach = (kernel_height - 1) * dilation;
        Index x_reach = (kernel_width - 1) * dilation;
        Index group_channels = groups ? channels / groups : 1;
        Index window_count = count / height / width / channels * out_height * out_width;
        float sum = 0;
        for (Index row = first_window(y, y_reach, stride); row < out_height && row * stride <= y; row++) {
            Index column = first_window(x, x_reach, stride);
            for (; column < out_width && column * stride <= x; column++) {
                Index y_offset = y - row * stride;
                Index x_offset = x - column * stride;
                if (y_offset % dilation || x_offset % dilation) continue;
                Index window = (p.sample * out_height + row) * out_width + column;
                Index tap = y_offset / dilation * kernel_width + x_offset / dilation;
                Index offset;
                if (groups) {
                    Index patch = p.channel / group_channels * window_count + window;
                    offset = (patch * kernel_height * kernel_width + tap) * group_channels + p.channel % group_channels;
                } else {
                    offset = window * channels + p.channel;
                }
                if (!argmax || argmax[offset] == (float)tap) sum += source[offset];
            }
        }
        out[i] = scale * sum;
    }
}

// activation(pool(x) + bias). With a 1x1 window, it applies only the bias and the activation.
KERNEL pool(Index count, const float* x, Index height, Index width, Index channels, Index out_height, Index out_width,
            Index kernel_height, Index kernel_width, Index stride, Index top, Index left, Index is_max, float scale,
            const float* bias, Index activation, float* out, float* argmax) {
    FOR_EACH(i) {
        Pixel p = unravel(i, out_height, out_width, channels);
        float result = 0;
        float best_tap = -1;
        for (Index ky = 0; ky < kernel_height; ky++) {
            float row_sum = 0;
            for (Index kx = 0; kx < kernel_width; kx++) {
                Index row = p.row * stride + ky - top;
                Index column = p.column * stride + kx - left;
                if (row < 0 || row >= height || column < 0 || column >= width) continue;
                float value = x[((p.sample * height + row) * width + column) * channels + p.channel];
                if (!is_max) {
                    row_sum += value;
                } else if (best_tap < 0 || value > result || value != value) {  // a NaN wins
                    result = value;
                    best_tap = (float)(ky * kernel_width + kx);
                }
            }
            result += row_sum;
        }
        out[i] = apply_unary(scale * result + (bias ? bias[p.channel] : 0.f), activation);
        if (argmax) argmax[i] = best_tap;
    }
}

// The gradient before an activation and, with `argmax`, before a max pool of `pool_size` too.
KERNEL epilogue_backward(Index count, const float* y, const float* dy, const float* argmax, Index pooled_height,
                         Index pooled_width, Index channels, Index pool_size, Index activation, float* dz) {
    FOR_EACH(i) {
        Index offset = i;
        bool is_maximum = true;
        if (argmax) {
            Pixel p = unravel(i, pooled_height * pool_size, pooled_width * pool_size, channels);
            Index pixel = (p.sample * pooled_height + p.row / pool_size) * pooled_width + p.column / pool_size;
            offset = pixel * channels + p.channel;
            is_maximum = argmax[offset] == (float)(p.row % pool_size * pool_size + p.column % pool_size);
        }
        dz[i] = is_maximum ? dy[offset] * derivative(y[offset], activation) : 0.f;
    }
}

// Row by row

// A row's statistics: its maximum, its ln Σ exp(x - maximum), and its sum of `target`.
enum { ROW_MAX, LOG_SUM_EXP, TARGET_SUM, STATISTIC_COUNT };

KERNEL row_statistics(Index count, const float* x, const float* target, Index size, float* statistics) {
    FOR_EACH(i) {
        float row_max = x[i * size];
        double sum_exp = 0;
        double target_sum = 0;
        for (Index j = i * size; j < (i + 1) * size; j++) row_max = fmaxf(row_max, x[j]);
        for (Index j = i * size; j < (i + 1) * size; j++) {
            sum_exp += expf(x[j] - row_max);
            target_sum += target ? target[j] : 0.f;
        }
        statistics[STATISTIC_COUNT * i + ROW_MAX] = row_max;
        statistics[STATISTIC_COUNT * i + LOG_SUM_EXP] = logf((float)sum_exp);
        statistics[STATISTIC_COUNT * i + TARGET_SUM] = (float)target_sum;
    }
}

HELPER float negative_log_softmax(float x, const float* statistics) {
    return (statistics[ROW_MAX] - x) + statistics[LOG_SUM_EXP];
}

KERNEL softmax(Index count, const float* x, const float* statistics, Index size, float* out) {
    FOR_EACH(i) out[i] = expf(-negative_log_softmax(x[i], statistics + STATISTIC_COUNT * (i / size)));
}

KERNEL row_dot_products(Index count, const float* a, const float* b, Index size, float* out) {
    FOR_EACH(i) {
        double sum = 0;
        for (Index j = i * size; j < (i + 1) * size; j++) sum += a[j] * b[j];
        out[i] = (float)sum;
    }
}

KERNEL softmax_backward(Index count, const float* y, const float* dy, const float* dot_products, Index size,
                        float* dx) {
    FOR_EACH(i) dx[i] = y[i] * (dy[i] - dot_products[i / size]);
}

KERNEL top_k_mask(Index count, const float* x, Index size, Index keep, float* out) {
    FOR_EACH(i) {
        Index rank = 0;
        Index start = i / size * size;
        for (Index j = start; j < start + size && rank < keep; j++) rank += x[j] > x[i] || (x[j] == x[i] && j < i);
        out[i] = rank < keep ? 1.f : 0.f;
    }
}

// Batch normalisation

KERNEL update_running(Index count, const float* mean, const float* variance, float bessel_factor, float* running_mean,
                      float* running_variance) {
    FOR_EACH(i) {
        running_mean[i] += NORM_MOMENTUM * (mean[i] - running_mean[i]);
        running_variance[i] += NORM_MOMENTUM * (variance[i] * bessel_factor - running_variance[i]);
    }
}

HELPER float inverse_std(float variance, float epsilon) { return 1.f / sqrtf(variance + epsilon); }

// The layer's output or, given `dy`, the gradient before its activation.
KERNEL normalize(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                 const float* bias, float epsilon, const float* dy, Index channels, Index activation, Index saves_input,
                 float* out) {
    FOR_EACH(i) {
        Index c = i % channels;
        float z = (x[i] - mean[c]) * inverse_std(variance[c], epsilon) * gain[c] + bias[c];
        float y = apply_unary(z, activation);
        float saved = saves_input ? z : y;
        out[i] = dy ? dy[i] * derivative(saved, activation) : y;
    }
}

KERNEL divide_by_std(Index count, const float* variance, float epsilon, float* values) {
    FOR_EACH(i) values[i] *= inverse_std(variance[i], epsilon);
}

// `inverse_count` is 1 / rows for batch statistics, and 0 for fixed ones.
KERNEL normalize_backward(Index count, const float* x, const float* mean, const float* variance, const float* gain,
                          float epsilon, const float* dz, const float* dgain, const float* dbias, Index channels,
                          float inverse_count, float* dx) {
    FOR_EACH(i) {
        Index c = i % channels;
        float scale = inverse_std(variance[c], epsilon);
        dx[i] = gain[c] * scale * (dz[i] - inverse_count * (dbias[c] + (x[i] - mean[c]) * scale * dgain[c]));
    }
}

// Losses

// Each value's term of the loss or, given `grad_loss`, its gradient.
KERNEL loss(Index count, const float* y, const float* target, const float* weights, const float* statistics,
            const float* grad_loss, Index size, Index kind, float target_scale, float target_offset, float cap,
            float scale, float* out) {
    FOR_EACH(i) {
        float label = target_scale * target[i] + target_offset;
        float error = y[i] - label;
        float result;
        if (kind == ENTROPY) {
            const float* row = statistics + STATISTIC_COUNT * (i / size);
            float negative_log_p = negative_log_softmax(y[i], row);
            if (grad_loss) {
                float label_sum = target_scale * row[TARGET_SUM] + size * target_offset;
                result = label_sum * expf(-negative_log_p) - label;
            } else {
                result = label * (negative_log_p > cap ? cap : negative_log_p);
            }
        } else if (kind == BINARY) {
            result = grad_loss ? logistic(y[i]) - label : softplus(y[i]) - y[i] * label;
        } else if (kind == MAE) {
            result = grad_loss ? sign(error) : fabsf(error);
        } else {
            result = grad_loss ? 2 * error : error * error;
        }
        out[i] = result * scale * (weights ? weights[i / size] : 1.f) * (grad_loss ? grad_loss[0] : 1.f);
    }
}

// Optimizers

KERNEL clip_factor(Index count, const float* squared_norm, float max_norm, float* out) {
    FOR_EACH(i) {
        float factor = max_norm / (sqrtf(squared_norm[i]) + CLIP_EPSILON);
        out[i] = factor > 1 ? 1.f : factor;
    }
}

KERNEL blend(Index count, const float* x, const float* rate, float* average) {
    FOR_EACH(i) average[i] += rate[0] * (x[i] - average[i]);
}

enum { LEARNING_RATE, BIAS_CORRECTION1, BIAS_CORRECTION2 };  // the `coefficients`

// With `is_used`, only the marked rows of `width` weights are updated, and their gradient is cleared.
KERNEL update(Index count, Index rule, float momentum, float one_minus_beta2, float epsilon, float l1, float l2,
              float decay, float lr_factor, const float* coefficients, const float* clip_factor, const float* is_used,
              Index width, float* dw, float* w, float* moment1, float* moment2) {
    FOR_EACH(i) {
        if (is_used && is_used[i / width] == 0) continue;
        float lr = lr_factor * coefficients[LEARNING_RATE];
        float grad = clip_factor[0] * dw[i] + l1 * sign(w[i]) + l2 * w[i];
        float denominator = 1;
        if (rule == ADAM || rule == RMSPROP) {
            moment2[i] += one_minus_beta2 * (grad * grad - moment2[i]);
            denominator = sqrtf(moment2[i] * coefficients[BIAS_CORRECTION2]) + epsilon;
        }

        float step;
        if (rule == GRADIENT) {
            moment1[i] = lr * grad + momentum * moment1[i];
            step = moment1[i];
        } else if (rule == ADAM) {
            moment1[i] += (1 - momentum) * (grad - moment1[i]);
            step = lr * coefficients[BIAS_CORRECTION1] * moment1[i] / denominator;
        } else {
            moment1[i] = momentum * moment1[i] + grad / denominator;
            step = lr * moment1[i];
        }
        w[i] -= lr * decay * w[i] + step;
        if (is_used) dw[i] = 0;
    }
}

// There is a thread for each column, so that no two add to one value.
KERNEL add_rows(Index count, const float* dy, const int* indices, Index index_count, Index rows, Index width, float* dw,
                float* is_used) {
    FOR_EACH(i) {
        for (Index position = 0; position < index_count; position++) {
            Index row = indices[position];
            if (row < 0 || row >= rows) continue;
            dw[row * width + i] += dy[position * width + i];
            if (i == 0) is_used[row] = 1;
        }
    }
}

// Recurrence: one step, with a thread for each value of the states.
// The gates 0 to 3 are an LSTM's i, f, g and o, and the gates 0 to 2 a GRU's r, z and n.

KERNEL cell_forward(Index count, Index cell, const float* hidden_gates, const float* bias, const float* x,
                    const float* mask, Index step, Index length, Index size, float* h, float* c, float* out,
                    float* gates, float* saved) {
    FOR_EACH(i) {
        Index gate_count = cell == LSTM ? 4 : 3;
        Index sample = i / size;
        Index unit = i % size;
        Index position = sample * length + step;
        Index gates_offset = position * gate_count * size + unit;
        float from_hidden[4];
        for (Index k = 0; k < gate_count; k++) {
            Index offset = (sample * gate_count + k) * size + unit;
            from_hidden[k] = hidden_gates[offset] + (bias ? bias[k * size + unit] : 0.f);
        }
        bool is_active = !mask || mask[position] != 0;

        float gate[4];
        float new_h;
        float saved_value;
        gate[0] = logistic(from_hidden[0] + x[gates_offset]);
        gate[1] = logistic(from_hidden[1] + x[gates_offset + size]);
        if (cell == LSTM) {
            gate[2] = tanhf(from_hidden[2] + x[gates_offset + 2 * size]);
            gate[3] = logistic(from_hidden[3] + x[gates_offset + 3 * size]);
            saved_value = is_active ? gate[1] * c[i] + gate[0] * gate[2] : c[i];  // the new cell state
            c[i] = saved_value;
            new_h = gate[3] * tanhf(saved_value);
        } else {
            saved_value = from_hidden[2];
            gate[2] = tanhf(x[gates_offset + 2 * size] + gate[0] * saved_value);
            new_h = gate[2] + gate[1] * (h[i] - gate[2]);
        }

        for (Index k = 0; k < gate_count; k++) gates[gates_offset + k * size] = gate[k];
        saved[position * size + unit] = saved_value;
        h[i] = is_active ? new_h : h[i];
        out[position * size + unit] = h[i];
    }
}

// `states` are an LSTM's cell states, or a GRU's hidden ones. The hidden state's gradient is `dh_via_weights` + `dh`.
KERNEL cell_backward(Index count, Index cell, const float* mask, const float* states, const float* gates,
                     const float* saved, const float* dy, Index step, Index previous_step, Index length, Index size,
                     const float* dh_via_weights, float* dh, float* dc, float* d_hidden_gates, float* dx, float* dz) {
    FOR_EACH(i) {
        Index gate_count = cell == LSTM ? 4 : 3;
        Index sample = i / size;
        Index unit = i % size;
        Index position = sample * length + step;
        Index gates_offset = position * gate_count * size + unit;
        bool is_active = !mask || mask[position] != 0;
        bool is_first_step = previous_step < 0 || previous_step >= length;
        float previous = is_first_step ? 0.f : states[(position - step + previous_step) * size + unit];
        float saved_value = saved[position * size + unit];
        float total_dh = dh[i] + dh_via_weights[i] + dy[position * size + unit];
        float gate0 = gates[gates_offset];
        float gate1 = gates[gates_offset + size];
        float gate2 = gates[gates_offset + 2 * size];

        float d_gate[4];
        if (cell == LSTM) {
            float gate3 = gates[gates_offset + 3 * size];
            float tanh_c = tanhf(saved_value);
            float total_dc = dc[i] + total_dh * gate3 * (1 - tanh_c * tanh_c);
            d_gate[0] = total_dc * gate2 * gate0 * (1 - gate0);
            d_gate[1] = total_dc * previous * gate1 * (1 - gate1);
            d_gate[2] = total_dc * gate0 * (1 - gate2 * gate2);
            d_gate[3] = total_dh * tanh_c * gate3 * (1 - gate3);
            dc[i] = is_active ? total_dc * gate1 : dc[i];
            dh[i] = is_active ? 0.f : total_dh;
        } else {
            d_gate[2] = total_dh * (1 - gate1) * (1 - gate2 * gate2);
            d_gate[1] = total_dh * (previous - gate2) * gate1 * (1 - gate1);
            d_gate[0] = d_gate[2] * saved_value * gate0 * (1 - gate0);
            dh[i] = is_active ? total_dh * gate1 : total_dh;
        }

        for (Index k = 0; k < gate_count; k++) {
            float d_input = is_active ? d_gate[k] : 0.f;
            dx[gates_offset + k * size] = d_input;
            float d_hidden = cell == GRU && k == 2 ? d_input * gate0 : d_input;  // the reset gate scales the candidate
            d_hidden_gates[(sample * gate_count + k) * size + unit] = d_hidden;
            if (dz) dz[gates_offset + k * size] = d_hidden;
        }
    }
}
