#include "cymempool/include/cymempool.h"
