local host, launch, leave = unpack(ARGV)
if get('state') ~= 'running' or get('launch') ~= launch then return false end
if leave == '1' then
  redis.call('ZREM', hosts, host)
  announce('run')
elseif not seat(host) then
  return false
end
return get('step') or '0'
