-- A sysbench test that repeats one statement. Each `?` in it becomes a random number.

sysbench.cmdline.options = {
    statement = { "the SQL", "" },
    range = { "the largest number", 1000 },
}

local connection

local function random_number()
    return sysbench.rand.uniform(1, sysbench.opt.range)
end

function thread_init()
    connection = sysbench.sql.driver():connect()
end

function event()
    connection:query((sysbench.opt.statement:gsub("%?", random_number)))
end
