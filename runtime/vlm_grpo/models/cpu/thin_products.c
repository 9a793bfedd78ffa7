/* y = x @ w.T in fp32, for an x of a few rows. thin_products.py compiles this for the local CPU.
 *
 * BLAS libraries first copy w into a layout of their own, which costs more than the product. Here w is read once,
 * in place. Every row of x is summed in the same order, so its result does not depend on the batch. */

#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

/* 12 sums, 3 vectors of w and 1 of x fill AVX2's 16 registers. */
#define X_ROWS 4
#define W_ROWS 3

#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16)));

INLINE float total(vector sums) {
    union { vector whole; quad parts[LANES / 4]; } split = {sums};
    quad sum = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Computes one tile of y. For each vector, it also prefetches from `ahead` and advances that by `pace` bytes. */
INLINE void tile(const float *x, const float *w, float *y, int64_t width, int64_t outputs, int x_rows, int w_rows,
                 uintptr_t ahead, int64_t pace) {
    vector sums[X_ROWS][W_ROWS] = {0};
    int64_t whole = width - width % LANES;
    for (int64_t k = 0; k < whole; k += LANES, ahead += pace) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        vector weights[W_ROWS];
        for (int j = 0; j < w_rows; j++) weights[j] = *(const vector *)(w + j * width + k);
        for (int i = 0; i < x_rows; i++) {
            vector inputs = *(const vector *)(x + i * width + k);
            for (int j = 0; j < w_rows; j++) sums[i][j] += inputs * weights[j];
        }
    }
    for (int i = 0; i < x_rows; i++)
        for (int j = 0; j < w_rows; j++) y[i * outputs + j] = total(sums[i][j]);
    for (int64_t k = whole; k < width; k++)
        for (int i = 0; i < x_rows; i++)
            for (int j = 0; j < w_rows; j++) y[i * outputs + j] += x[i * width + k] * w[j * width + k];
}

/* Multiplies all of x by one band of `w_rows` rows of w, and prefetches the band after the next one. */
INLINE void band(const float *x, const float *w, float *y, int64_t rows, int64_t width, int64_t outputs, int w_rows) {
    int64_t pace = sizeof(vector) * w_rows / ((rows + X_ROWS - 1) / X_ROWS);
    uintptr_t ahead = (uintptr_t)w + 2 * w_rows * width * sizeof(float);
    for (; rows > 0; rows -= X_ROWS, x += X_ROWS * width, y += X_ROWS * outputs, ahead += pace * (width / LANES)) {
        /* With constant counts the compiler keeps the sums in registers. */
        if (rows >= 4) tile(x, w, y, width, outputs, 4, w_rows, ahead, pace);
        else if (rows == 3) tile(x, w, y, width, outputs, 3, w_rows, ahead, pace);
        else if (rows == 2) tile(x, w, y, width, outputs, 2, w_rows, ahead, pace);
        else tile(x, w, y, width, outputs, 1, w_rows, ahead, pace);
    }
}

void thin_product(const float *x, const float *w, float *y, int64_t rows, int64_t width, int64_t outputs,
                  int threads) {
    int64_t whole = outputs - outputs % W_ROWS;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t n = 0; n < whole; n += W_ROWS) band(x, w + n * width, y + n, rows, width, outputs, W_ROWS);
    for (int64_t n = whole; n < outputs; n++) band(x, w + n * width, y + n, rows, width, outputs, 1);
}
