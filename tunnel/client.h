/* The site's end of a tunnel: forwards a socket's bytes to the broker's URL and back. */
#pragma once

#include "worker/connection/forwarder.h"

fedmq_forward_fn fedmq_tunnel_client_run;

/* Lets this process's workers, controllers and admins connect to URLs. Call it before they do. */
void fedmq_tunnel_client_install(void);
