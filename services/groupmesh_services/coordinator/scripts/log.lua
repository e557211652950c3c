if not get('state') then return end
for _, line in ipairs(ARGV) do redis.call('XADD', logs, 'MAXLEN', 2000, '*', 'line', line) end
redis.call('EXPIRE', logs, 30 * 24 * 3600)
