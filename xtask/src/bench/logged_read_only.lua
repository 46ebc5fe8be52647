-- sysbench's oltp_read_only, with a line for each transaction in the format of pgbench's logs.
require("oltp_read_only")

local ffi = require("ffi")
ffi.cdef("int gettimeofday(long *time, void *zone);")
local time, transaction, log = ffi.new("long[2]"), event, nil

local function now_us()
   ffi.C.gettimeofday(time, nil)
   return tonumber(time[0]) * 1000000 + tonumber(time[1])
end

function event()
   log = log or assert(io.open("log." .. sysbench.tid, "w"))
   local began_us = now_us()
   transaction()
   local ended_us = now_us()
   log:write(string.format("0 0 %d 0 %d %d\n", ended_us - began_us, tonumber(time[0]), tonumber(time[1])))
end
