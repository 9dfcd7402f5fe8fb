#include "common/codec/quantizer.h"

const fedmq_codec_t fedmq_codec_int8 = {"int8", FEDMQ_QUANTIZER(FEDMQ_I8),
                                        .has_error_feedback = true};
