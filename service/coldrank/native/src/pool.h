#pragma once

/* Call `work` on this thread and on up to `wanted - 1` helpers, as long as no more than `threads` are then at work.
 * Any one call must be able to do all the work, since a helper that is late is not waited for. */
void share_work(void (*work)(void *), void *argument, int wanted, int threads);
