local host = ARGV[1]
local state = get('state')
if state ~= 'pending' and state ~= 'running' then return false end
if not seat(host) then return false end
if state == 'pending' then
  redis.call('HSET', meta, 'state', 'running')
  moved()
  announce('run')
end
return get('launch')
