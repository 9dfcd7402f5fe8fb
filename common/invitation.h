/* An invitation: one line of text that authorizes the enrolment of one key.
 *
 *   fedmq-invite-1:NAME:ROLE:KEYS:ADDRESS
 *
 * KEYS is the broker's public key and a secret key valid only for enrolment, in base64url. */
#pragma once

#include "common/kit.h"

bool fedmq_is_invitation(const char *text);

/* The caller wipes and frees the result. */
char *fedmq_invitation_format(const fedmq_kit_t *kit);

/* Allows trailing white space. No error quotes `text`. */
bool fedmq_invitation_parse(const char *text, fedmq_kit_t *kit, fedmq_error_t *err);
