/* Valid as C11 and as C++: calls a function of each public header, and prints the results. */
#include <fedmq.h>

#include <stdio.h>

int main(void)
{
    const uint64_t shape[] = {2, 3};
    const fedmq_tensor_t tensor = {"w", FEDMQ_F32, 2, shape, NULL};
    fedmq_error_t err;
    fedmq_params_t *params = fedmq_params_new(&tensor, 1, &err);
    if (!params)
        return 1;
    printf("%s %zu\n", fedmq_request(NULL, NULL).name, fedmq_params_bytes(params));
    fedmq_params_release(&params);
    return 0;
}
