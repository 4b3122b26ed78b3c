"""A client of several servers, which it joins into one."""
