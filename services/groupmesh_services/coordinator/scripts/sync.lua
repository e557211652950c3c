local token, step, policy, metrics = unpack(ARGV)
local saved_end, window_start, window_end = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
if get('token') ~= token or get('state') ~= 'running' then return false end
if get('policy') == policy and tonumber(get('freed')) == saved_end
    and tonumber(get('window_end')) == window_end then
  return true
end

for slot = tonumber(get('freed') or saved_end), saved_end - 1 do
  for _, hash in ipairs({leases, pending, scored}) do redis.call('HDEL', hash, slot) end
  for _, queue in pairs(queues) do redis.call('ZREM', queue, slot) end
  redis.call('HDEL', accepted, 'sample:' .. slot, 'score:' .. slot)
  redis.call('HDEL', setbacks, 'failed:' .. slot, 'expired:' .. slot)
end
for slot = window_start, window_end - 1 do
  if redis.call('HEXISTS', scored, slot) == 0 and not redis.call('ZSCORE', queues.score, slot) then
    redis.call('ZADD', queues.sample, 'NX', slot, slot)
  end
end
-- The rest are pairs of a slot and the group that names its row.
for index = 8, #ARGV, 2 do
  if redis.call('ZSCORE', queues.sample, ARGV[index]) then
    redis.call('HSETNX', pending, ARGV[index], ARGV[index + 1])
  end
end
redis.call('HSET', meta, 'step', step, 'policy', policy, 'metrics', metrics, 'freed', saved_end,
  'window_end', window_end)
announce('sample')
announce('run')
return true
