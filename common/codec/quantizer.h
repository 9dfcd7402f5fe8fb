/* The functions of a codec that quantizes groups of FEDMQ_BLOCK_CODES values to a scale and codes.
 */
#pragma once

#include "common/codec/codec.h"

typeof(*(fedmq_codec_t){}.get_max_encoded_bytes) fedmq_get_quantized_bytes;
typeof(*(fedmq_codec_t){}.encode) fedmq_quantize_block;
typeof(*(fedmq_codec_t){}.decode) fedmq_dequantize_block;

/* Initializers for a fedmq_codec_t. `code_dtype` is FEDMQ_I8, FEDMQ_F16 or FEDMQ_BF16. */
#define FEDMQ_QUANTIZER(code_dtype)                                                                \
    .parameters = &(const fedmq_dtype_t){code_dtype},                                              \
    .get_max_encoded_bytes = fedmq_get_quantized_bytes, .encode = fedmq_quantize_block,            \
    .decode = fedmq_dequantize_block
