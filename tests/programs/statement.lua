-- A sysbench test that repeats one statement. Each `?` in it becomes a random number.

sysbench.cmdline.options = {
    statement = { "the SQL", "" },
    range = { "the largest number", 1000 },
    first = { "SQL for the start of each connection", "" },
    prepared = { "prepare it once, and bind its one `?`", false },
}

local connection, prepared, parameter

local function random_number()
    return sysbench.rand.uniform(1, sysbench.opt.range)
end

function thread_init()
    connection = sysbench.sql.driver():connect()
    if sysbench.opt.first ~= "" then
        connection:query(sysbench.opt.first)
    end
    if sysbench.opt.prepared then
        prepared = connection:prepare(sysbench.opt.statement)
        parameter = prepared:bind_create(sysbench.sql.type.INT)
        prepared:bind_param(parameter)
    end
end

function event()
    if prepared then
        parameter:set(random_number())
        prepared:execute()
    else
        connection:query((sysbench.opt.statement:gsub("%?", random_number)))
    end
end
