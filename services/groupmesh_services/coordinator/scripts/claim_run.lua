local host = ARGV[1]
if get('state') == 'pending' then
  redis.call('HSET', meta, 'state', 'running', 'host', host)
  announce('run')
end
return get('state') == 'running' and get('host') == host
