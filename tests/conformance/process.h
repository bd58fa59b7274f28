/* SPDX-License-Identifier: GPL-2.0 */
#ifndef PROCESS_H
#define PROCESS_H

/* One question runs this program again with this option. It then only calls after_exec(). */
#define EXEC_OPTION "after-exec"

/* Returns the exit status. */
int after_exec(void);

#endif /* PROCESS_H */
