/* Softmax over the rows of a C-contiguous float matrix, and its gradient. */
#include <math.h>
#include <stddef.h>

void softmax(const float *x, float *out, size_t rows, size_t columns) {
    for (size_t row = 0; row < rows; row++, x += columns, out += columns) {
        float largest = -INFINITY, total = 0;
        for (size_t i = 0; i < columns; i++) largest = fmaxf(largest, x[i]);
        for (size_t i = 0; i < columns; i++) total += out[i] = expf(x[i] - largest);
        for (size_t i = 0; i < columns; i++) out[i] /= total;
    }
}

static void gradient(const float *dout, const float *out, float *dx, size_t rows, size_t columns, size_t summed) {
    for (size_t row = 0; row < rows; row++, dout += columns, out += columns, dx += columns) {
        float dot = 0;
        for (size_t i = 0; i < summed; i++) dot += dout[i] * out[i];
        for (size_t i = 0; i < columns; i++) dx[i] = out[i] * (dout[i] - dot);
    }
}

void softmax_grad(const float *dout, const float *out, float *dx, size_t rows, size_t columns) {
    gradient(dout, out, dx, rows, columns, columns);
}

/* Wrong on purpose: it sums in blocks of 8, and forgets the last partial block. */
void softmax_grad_without_tail(const float *dout, const float *out, float *dx, size_t rows, size_t columns) {
    gradient(dout, out, dx, rows, columns, columns / 8 * 8);
}
