#include "common/codec/quantizer.h"

const fedmq_codec_t fedmq_codec_fp16 = {"fp16", FEDMQ_QUANTIZER(FEDMQ_F16)};
