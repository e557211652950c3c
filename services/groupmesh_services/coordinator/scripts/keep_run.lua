local host, launch, leave, own_engines = unpack(ARGV)
if get('state') ~= 'running' or get('launch') ~= launch then return false end
if leave == '1' then
  redis.call('ZREM', hosts, host)
  announce('run')
elseif not seat(host) then
  return false
elseif own_engines ~= '' then
  redis.call('HSET', engines, host, own_engines)
end
return get('step') or '0'
