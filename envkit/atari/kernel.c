/* The compiled twin of screens.Shrinker, for 210x160 screens and 84x84 frames. screens.py loads and checks it.
 *
 * An average that falls exactly on a half is rounded by its float error. So this adds up the same float32 products
 * in the same order as OpenCV's INTER_AREA, and must be built without fast or fused arithmetic.
 */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { HEIGHT = 210, WIDTH = 160, SCREEN = HEIGHT * WIDTH, SIDE = 84 };
enum { ROWS = 5, COLUMNS = 40, NEW_ROWS = 2, NEW_COLUMNS = 21 }; /* A tile, before and after. */
enum { LANES = 8, TAPS = 3 };

/* The share of a tile's new column that comes from an old one. Lengths are in 21sts of an old pixel. */
static inline float weight(int column, int source)
{
    int left = column * COLUMNS, right = left + COLUMNS;
    int from = source * NEW_COLUMNS, to = from + NEW_COLUMNS;
    int overlap = (right < to ? right : to) - (left > from ? left : from);
    return overlap > 0 ? (float)(overlap / (double)COLUMNS) : 0.0f;
}

/* Adding 1.5 * 2^23 leaves no bits for a fraction, so it rounds a half to the even neighbour. */
static inline uint8_t rounded(float value)
{
    float shifted = value + 12582912.0f;
    return (uint8_t)(shifted - 12582912.0f);
}

static void redo_tile(const uint8_t *screens, const uint8_t *greys, uint8_t *frame)
{
    /* Stored by columns, and padded, so that the compiler can work on all rows at once. */
    float grey[COLUMNS + 1][LANES] = {{0}};
    for (int row = 0; row < ROWS; row++) {
        const uint8_t *one = screens + row * WIDTH, *other = one + SCREEN;
        for (int column = 0; column < COLUMNS; column++)
            grey[column][row] = greys[other[column] << 8 | one[column]];
    }
#ifdef __GNUC__
#pragma GCC unroll 21
#endif
    for (int column = 0; column < NEW_COLUMNS; column++) {
        int first = column * COLUMNS / NEW_COLUMNS;
        float sums[LANES] = {0};
        for (int source = first; source < first + TAPS; source++)
            for (int row = 0; row < LANES; row++)
                sums[row] += grey[source][row] * weight(column, source);
        frame[column] = rounded(0.4f * sums[0] + 0.4f * sums[1] + 0.2f * sums[2]);
        frame[column + SIDE] = rounded(0.2f * sums[2] + 0.4f * sums[3] + 0.4f * sums[4]);
    }
}

static inline int tile_differs(const uint8_t *screen, const uint8_t *last)
{
    uint64_t bits = 0;
    for (int row = 0; row < ROWS; row++)
        for (int at = row * WIDTH; at < row * WIDTH + COLUMNS; at += 8) {
            uint64_t now, before;
            memcpy(&now, screen + at, 8);
            memcpy(&before, last + at, 8);
            bits |= now ^ before;
        }
    return bits != 0;
}

/* Bring `frame`, which was made from the two screens in `last`, up to date with the two in `screens`.
 * `greys` has an entry for each pair of palette indices. */
static void shrink(const uint8_t *screens, uint8_t *last, const uint8_t *greys, uint8_t *frame)
{
    const size_t band = ROWS * WIDTH;
    for (int top = 0; top < HEIGHT; top += ROWS, screens += band, last += band, frame += NEW_ROWS * SIDE) {
        if (!memcmp(screens, last, band) && !memcmp(screens + SCREEN, last + SCREEN, band))
            continue;
        for (int left = 0; left < WIDTH; left += COLUMNS)
            if (tile_differs(screens + left, last + left) || tile_differs(screens + SCREEN + left, last + SCREEN + left))
                redo_tile(screens + left, greys, frame + left / COLUMNS * NEW_COLUMNS);
        memcpy(last, screens, band);
        memcpy(last + SCREEN, screens + SCREEN, band);
    }
}

/* shrink(screens, last, greys, frame), on bytearrays from screens.aligned: each is used from its first cache line. */
static PyObject *call_shrink(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    static const Py_ssize_t sizes[] = {2 * SCREEN, 2 * SCREEN, 256 * 256, SIDE * SIDE};
    uint8_t *starts[4];
    for (int at = 0; at < 4; at++) {
        if (count != 4 || !PyByteArray_Check(arguments[at]) || PyByteArray_Size(arguments[at]) != sizes[at] + 64) {
            PyErr_SetString(PyExc_TypeError, "shrink() takes four bytearrays of fixed sizes.");
            return NULL;
        }
        uint8_t *memory = (uint8_t *)PyByteArray_AsString(arguments[at]);
        starts[at] = memory + (64 - (uintptr_t)memory % 64) % 64;
    }
    shrink(starts[0], starts[1], starts[2], starts[3]);
    return Py_NewRef(Py_None); /* Py_RETURN_NONE of newer headers would miscount on Python 3.10. */
}

static PyMethodDef methods[] = {{"shrink", (PyCFunction)(void (*)(void))call_shrink, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void)
{
    return PyModuleDef_Init(&definition);
}
