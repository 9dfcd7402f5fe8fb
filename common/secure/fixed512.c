#include "common/secure/fixed512.h"

#include <assert.h>
#include <math.h>
#include <sodium.h>

enum { BYTES = sizeof(fedmq_fixed512_t), FRACTION_BITS = 8 * BYTES / 2 };

static double get_byte_unit(size_t byte)
{
    return ldexp(1, 8 * (int)byte - FRACTION_BITS);
}

static fedmq_fixed512_t negate(fedmq_fixed512_t self)
{
    fedmq_fixed512_t result = {};
    sodium_sub(result.bytes, self.bytes, BYTES);
    return result;
}

fedmq_fixed512_t fedmq_fixed512_from_double(double value)
{
    double remainder = fabs(value);
    assert(remainder < FEDMQ_FIXED512_LIMIT);
    fedmq_fixed512_t self;
    for (size_t byte = BYTES; byte-- > 0;) {
        self.bytes[byte] = (uint8_t)(remainder / get_byte_unit(byte));
        remainder -= self.bytes[byte] * get_byte_unit(byte);
    }
    return value < 0 ? negate(self) : self;
}

double fedmq_fixed512_to_double(fedmq_fixed512_t self)
{
    bool is_negative = self.bytes[BYTES - 1] >> 7;
    fedmq_fixed512_t magnitude = is_negative ? negate(self) : self;
    double value = 0;
    for (size_t byte = 0; byte < BYTES; byte++)
        value += magnitude.bytes[byte] * get_byte_unit(byte);
    return is_negative ? -value : value;
}
